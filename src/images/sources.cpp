#include "images/sources.h"

#include <curl/curl.h>
#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <exception>
#include <fstream>
#include <memory>

#include "base/error.h"
#include "base/requests/cancellation.h"
#include "base/stopwatch.h"
#include "base/strings.h"
#include "images/decoders/decode.h"

namespace nibble {
namespace {

constexpr int kMaxRedirects = 5;
constexpr double kMaxFetchSeconds = 10;

void append_within_limit(LeasedText& file, std::string_view more) {
  if (std::ssize(file.text()) + std::ssize(more) > kMaxImageBytes) {
    fail("it is larger than {}", format_bytes(kMaxImageBytes));
  }
  file += more;
}

LeasedText read_file(const std::filesystem::path& path) {
  std::ifstream stream(path, std::ios::binary);
  LeasedText file;
  for (std::array<char, 1 << 16> piece; stream.read(piece.data(), piece.size()).gcount() > 0;) {
    append_within_limit(file, {piece.data(), static_cast<size_t>(stream.gcount())});
  }
  if (!stream.eof()) fail("it cannot be read: {}", std::strerror(errno));
  return file;
}

// Clients also wrap lines, and use the alphabet for URLs.
bool is_skipped(char letter) { return letter == '=' || (letter >= '\t' && letter <= '\r') || letter == ' '; }
char standard_digit(char letter) { return letter == '-' ? '+' : letter == '_' ? '/' : letter; }

void decode_base64(std::string_view digits, char* to) {
  const auto* from = reinterpret_cast<const unsigned char*>(digits.data());
  if (EVP_DecodeBlock(reinterpret_cast<unsigned char*>(to), from, static_cast<int>(digits.size())) < 0) {
    fail("its data: URL is not valid base64");
  }
}

LeasedText read_data(std::string_view url) {
  const size_t comma = url.find(',');
  if (comma == std::string_view::npos || !lower_case(url.substr(0, comma)).ends_with(";base64")) {
    fail("its data: URL must have the form data:TYPE;base64,DATA");
  }
  std::string_view digits = url.substr(comma + 1);
  while (digits.ends_with('=')) digits.remove_suffix(1);
  uint8_t irregular = 0;  // a bool would keep the loop from being vectorized
  for (const char letter : digits) irregular |= (letter <= ' ') | (letter == '=') | (letter == '-') | (letter == '_');
  std::string mended;
  if (irregular != 0) {
    std::ranges::remove_copy_if(digits, std::back_inserter(mended), is_skipped);
    std::ranges::transform(mended, mended.begin(), standard_digit);
    digits = mended;
  }
  const size_t bytes = digits.size() * 3 / 4;
  if (bytes > kMaxImageBytes) fail("it is larger than {}", format_bytes(kMaxImageBytes));
  const size_t groups = digits.size() / 4;
  std::string file(3 * groups + 3, '\0');
  decode_base64(digits.substr(0, 4 * groups), file.data());
  decode_base64(fmt::format("{:A<4}", digits.substr(4 * groups)), &file[3 * groups]);
  file.resize(bytes);
  return LeasedText(std::move(file));
}

// What is checked is this parse, and libcurl is given the same.
class Url {
 public:
  explicit Url(const std::string& text) {
    if (text.find('\0') != std::string::npos ||
        curl_url_set(url_.get(), CURLUPART_URL, replace_all(text, " ", "%20").c_str(), 0) != CURLUE_OK) {
      fail("its URL is malformed");
    }
  }

  CURLU* handle() const { return url_.get(); }

  std::string part(CURLUPart which, unsigned flags = 0) const {
    char* value = nullptr;
    curl_url_get(url_.get(), which, &value, flags);
    const std::unique_ptr<char, void (*)(void*)> owner(value, curl_free);
    return value == nullptr ? "" : value;
  }

 private:
  std::unique_ptr<CURLU, void (*)(CURLU*)> url_{curl_url(), curl_url_cleanup};
};

// What lies outside the folder gets the same answer whether or not it exists.
LeasedText read_local(const Url& url, const std::filesystem::path& folder) {
  if (folder.empty()) fail("a file: URL needs a server started with --allowed-local-media-path");
  std::error_code error;
  const std::filesystem::path file = std::filesystem::canonical(url.part(CURLUPART_PATH, CURLU_URLDECODE), error);
  const std::filesystem::path root = error ? folder : std::filesystem::canonical(folder, error);
  if (error || std::ranges::mismatch(root, file).in1 != root.end() || !std::filesystem::is_regular_file(file, error)) {
    fail("there is no such file under --allowed-local-media-path");
  }
  return read_file(file);
}

void check_host(const Url& url, const MediaAccess& access) {
  const std::string scheme = url.part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") fail("it is redirected to a URL that is not http: or https:");
  const std::string host = lower_case(url.part(CURLUPART_HOST));
  const auto names_host = [&](const std::string& domain) {
    return lower_case(domain) == host || fmt::format("[{}]", lower_case(domain)) == host;
  };
  if (!access.any_domain && std::ranges::none_of(access.domains, names_host)) {
    fail("the host {} is not one of the server's --allowed-media-domains. Send the image as a data: URL",
         printable(host, 100));
  }
}

struct Download {
  LeasedText file;
  std::exception_ptr failure;
};

size_t on_body(char* bytes, size_t /*one*/, size_t count, Download* download) {
  try {
    CancellationScope::throw_if_cancelled();
    append_within_limit(download->file, {bytes, count});
    return count;
  } catch (const std::exception&) {
    download->failure = std::current_exception();
    return 0;
  }
}

LeasedText fetch(Url url, const MediaAccess& access) {
  static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
  if (started != CURLE_OK) fail("cannot start libcurl: {}", curl_easy_strerror(started));
  const Stopwatch stopwatch;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    check_host(url, access);
    const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl_easy_init(), curl_easy_cleanup);
    CURL* curl = handle.get();
    Download download;
    curl_easy_setopt(curl, CURLOPT_CURLU, url.handle());
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "nibble");
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS,
                     std::max(static_cast<long>(1000 * (kMaxFetchSeconds - stopwatch.seconds())), 1L));
    if (!access.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, access.ca_file.c_str());
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, &download);
    const CURLcode code = curl_easy_perform(curl);
    if (download.failure) std::rethrow_exception(download.failure);
    if (code == CURLE_OPERATION_TIMEDOUT) fail("it did not arrive within {} s", kMaxFetchSeconds);
    if (code != CURLE_OK) fail("it cannot be fetched: {}", curl_easy_strerror(code));

    long status = 0;
    const char* next = nullptr;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &next);
    if (status == 200) return std::move(download.file);
    if (status / 100 != 3 || next == nullptr) fail("its host answered with the status {}", status);
    url = Url(next);
  }
  fail("it is redirected more than {} times", kMaxRedirects);
}

}  // namespace

LeasedText read_image_url(std::string_view url, const MediaAccess& access) {
  constexpr size_t kMaxSchemeBytes = 6;
  url = trim(url);
  const std::string start = lower_case(url.substr(0, kMaxSchemeBytes));
  if (start.starts_with("data:")) return read_data(url);
  if (start.starts_with("file:")) return read_local(Url(std::string(url)), access.folder);
  if (start.starts_with("http:") || start == "https:") return fetch(Url(std::string(url)), access);
  fail("its URL must begin with data:, https:, http: or file:");
}

std::string data_url_of(const std::string& name, MediaAccess access) {
  access.any_domain = access.domains.empty();
  const bool is_url = name.starts_with("https://") || name.starts_with("http://") || name.starts_with("data:");
  const LeasedText bytes = is_url ? read_image_url(name, access) : read_file(name);
  decode_image(bytes.text());
  std::string digits(bytes.size() / 3 * 4 + 5, '\0');
  const auto* from = reinterpret_cast<const unsigned char*>(bytes.text().data());
  digits.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(digits.data()), from, static_cast<int>(bytes.size())));
  return "data:;base64," + digits;
}

}  // namespace nibble
