#include "checkpoint/hub/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <initializer_list>
#include <regex>

#include "base/error.h"
#include "base/os/environment.h"
#include "base/os/text_file.h"
#include "base/strings.h"

namespace nibble::hub {
namespace {

namespace fs = std::filesystem;

constexpr double kDefaultTimeout = 10;
constexpr double kMaxTimeout = 3600;

// The first of these variables that is set and not blank.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const std::string_view value = trim(environment(name)); !value.empty()) return std::string(value);
  }
  return "";
}

bool switched_on(const char* name) {
  const std::string value = lower_case(variable({name}));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

std::chrono::seconds timeout(const char* name) {
  const double given = std::strtod(variable({name}).c_str(), nullptr);
  return std::chrono::seconds(static_cast<int>(given > 0 ? std::clamp(given, 1.0, kMaxTimeout) : kDefaultTimeout));
}

fs::path home_folder() {
  if (std::string home = variable({"HOME"}); !home.empty()) return home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : "/";
}

// "~" or "~user" at the start, as Python's os.path.expanduser.
std::string expand_user(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  if (end == 1) return home_folder().string() + path.substr(end);
  const passwd* user = getpwnam(path.substr(1, end - 1).c_str());
  return user != nullptr ? user->pw_dir + path.substr(end) : path;
}

// $NAME and ${NAME}, as os.path.expandvars: one that is not set stays as it is written.
std::string expand_variables(std::string path) {
  static const std::regex kReference(R"(\$(?:(\w+)|\{([^}]*)\}))");
  std::string done;
  for (std::smatch match; std::regex_search(path, match, kReference); path = match.suffix()) {
    const char* value = std::getenv((match.str(1) + match.str(2)).c_str());
    done += match.prefix().str() + (value != nullptr ? value : match.str());
  }
  return done + path;
}

// Service files and container manifests pass these on unexpanded.
fs::path folder_from(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string value = variable(names);
  return value.empty() ? fallback : fs::path(expand_variables(expand_user(value)));
}

std::string stored_token(const fs::path& hf_home) {
  if (switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  if (std::string token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}); !token.empty()) return token;
  const fs::path file = folder_from({"HF_TOKEN_PATH"}, hf_home / "token");
  return access(file.c_str(), R_OK) == 0 ? read_text_file(file) : "";
}

fs::path hf_home() {
  return folder_from({"HF_HOME"}, folder_from({"XDG_CACHE_HOME"}, home_folder() / ".cache") / "huggingface");
}

}  // namespace

// A wheel's libcurl knows only where the system that built it keeps its certificates.
std::string trusted_certificates() {
  std::string chosen = variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  if (!chosen.empty()) return chosen;
  for (const char* file : {"/etc/ssl/certs/ca-certificates.crt",  // Debian, Ubuntu and Arch
                           "/etc/pki/tls/certs/ca-bundle.crt",    // Red Hat and Amazon Linux
                           "/etc/ssl/ca-bundle.pem"}) {           // SUSE
    if (access(file, R_OK) == 0) return file;
  }
  return "";
}

fs::path choose_cache_folder(const fs::path& given) {
  return given.empty() ? folder_from({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, hf_home() / "hub") : given;
}

Settings read_settings(const std::string& token, const fs::path& cache_folder) {
  Settings settings{
      .endpoint = variable({"HF_ENDPOINT"}),
      .cache_folder = choose_cache_folder(cache_folder),
      .token = std::string(trim(token.empty() ? stored_token(hf_home()) : token)),
      .offline = switched_on("HF_HUB_OFFLINE") || switched_on("TRANSFORMERS_OFFLINE"),
      .metadata_timeout = timeout("HF_HUB_ETAG_TIMEOUT"),
      .download_timeout = timeout("HF_HUB_DOWNLOAD_TIMEOUT"),
      .ca_file = trusted_certificates(),
      .ca_folder = variable({"SSL_CERT_DIR"}),
      .http_proxy = variable({"http_proxy", "HTTP_PROXY"}),
  };
  while (settings.endpoint.ends_with('/')) settings.endpoint.pop_back();
  if (settings.endpoint.empty()) settings.endpoint = "https://huggingface.co";
  if (!settings.endpoint.starts_with("http://") && !settings.endpoint.starts_with("https://")) {
    fail("HF_ENDPOINT must start with https:// or http://");
  }
  if (!std::ranges::all_of(settings.token, [](unsigned char letter) { return std::isgraph(letter) != 0; })) {
    fail("the Hugging Face token holds a space, a line break or another character that no token has. Copy it again");
  }
  return settings;
}

}  // namespace nibble::hub
