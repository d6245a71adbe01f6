#include "checkpoint/hub/repository.h"

#include <simdjson.h>

#include <algorithm>
#include <cctype>

#include "base/strings.h"

namespace nibble::hub {
namespace {

constexpr size_t kMaxNameBytes = 96;
constexpr int64_t kMaxFileBytes = int64_t{1} << 50;  // keeps sums of sizes from overflowing

bool is_plain_name(std::string_view name) {
  const auto allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || letter == '-' || letter == '_' || letter == '.';
  };
  return !name.empty() && name.size() <= kMaxNameBytes && name.front() != '.' && name.front() != '-' &&
         std::ranges::all_of(name, allowed);
}

std::string bare_etag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

std::string encode_revision(const std::string& revision) { return replace_all(percent_encode(revision), "/", "%2F"); }

}  // namespace

bool is_repository_id(std::string_view text) {
  // The cache spells the slash as "--".
  if (text.find("--") != std::string_view::npos) return false;
  const size_t slash = text.find('/');
  return is_plain_name(text.substr(0, slash)) &&
         (slash == std::string_view::npos || is_plain_name(text.substr(slash + 1)));
}

bool is_hex(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

Repository::Repository(HttpClient& http, std::string id, std::string revision, int attempts)
    : http_(http), id_(std::move(id)), revision_(std::move(revision)) {
  const std::string url =
      fmt::format("{}/api/models/{}/revision/{}", http_.settings().endpoint, id_, encode_revision(revision_));
  try {
    read_listing(http_.get_text(url, attempts));
  } catch (const Refusal& refusal) {
    explain(refusal, "");
  }
}

void Repository::read_listing(const std::string& text) {
  try {
    simdjson::dom::parser parser;
    const simdjson::dom::element listing = parser.parse(text);
    commit_ = std::string_view(listing["sha"]);
    for (const simdjson::dom::element sibling : simdjson::dom::array(listing["siblings"])) {
      files_.emplace(std::string_view(sibling["rfilename"]));
    }
  } catch (const simdjson::simdjson_error&) {
    fail("{} did not answer as a Hugging Face Hub does. Check HF_ENDPOINT and any proxy. It sent: {}", http_.origin(),
         printable(text, 80));
  }
  if (!is_hex(commit_, kSha1Digits)) fail("{} gave '{}' as the commit of {}", http_.origin(), printable(commit_), id_);
}

std::string Repository::file_url(const std::string& name) const {
  // Every file is asked for before it is written, so this guards the folders too.
  if (!stays_inside(name)) fail("{} lists '{}', which is outside the model's folder", id_, printable(name));
  return fmt::format("{}/{}/resolve/{}/{}", http_.settings().endpoint, id_, commit_, percent_encode(name));
}

RemoteFile Repository::describe(const std::string& name) const {
  // A redirect to storage describes the file itself. The storage's own ETag is of no use.
  std::string linked_etag;
  const auto describes_file = [&](const Reply& redirect) {
    if (linked_etag.empty()) linked_etag = redirect.header("x-linked-etag");
    return !linked_etag.empty() && redirect.number("x-linked-size") >= 0;
  };
  try {
    const Reply reply = http_.head(file_url(name), describes_file);
    const int64_t size = reply.number(describes_file(reply) ? "x-linked-size" : "content-length");
    const std::string etag = bare_etag(linked_etag.empty() ? reply.header("etag") : linked_etag);
    if (!is_plain_name(etag) || size < 0 || size > kMaxFileBytes) {
      fail("{} gave no usable hash and size for {} of {} (ETag '{}', size {})", http_.origin(), printable(name), id_,
           printable(etag), size);
    }
    return {.name = name, .etag = etag, .size = size};
  } catch (const Refusal& refusal) {
    explain(refusal, name);
  }
}

int64_t Repository::read(const std::string& name, int64_t begin, int64_t end, HttpClient::Sink sink) const {
  try {
    return http_.get_range(file_url(name), begin, end, sink);
  } catch (const Refusal& refusal) {
    if (refusal.reply.status == 416 && begin == 0) return 0;  // an empty file has no first byte
    explain(refusal, name);
  }
}

void Repository::explain(const Refusal& refusal, const std::string& file) const {
  const std::string code = refusal.reply.header("x-error-code");
  const long status = refusal.reply.status;
  const char* remedy = http_.settings().token.empty() ? "set HF_TOKEN to a token of an account that has access"
                                                      : "check that the token is valid and its account has access";
  if (code == "GatedRepo") fail("{} is gated. Ask for access at {}/{}, and {}", id_, http_.origin(), id_, remedy);
  if (code == "RevisionNotFound") {
    fail("{} has no branch, tag or commit '{}'. Check --revision", id_, printable(revision_));
  }
  if (!file.empty()) fail("cannot download {} of {}: {}", printable(file), id_, refusal.what());
  if (code == "RepoNotFound" || status == 401 || status == 403 || status == 404) {
    fail(
        "'{}' is neither a folder nor a model that is open to you on the Hub ({}). Check the spelling; if the model is "
        "private, {}",
        id_, refusal.what(), remedy);
  }
  throw Error(refusal.what());
}

}  // namespace nibble::hub
