#include "server/http/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cctype>

#include "base/strings.h"

namespace nibble {

ApiKeys::ApiKeys(const std::vector<std::string>& keys) {
  for (const std::string& key : keys) digests_.push_back(digest(trim(key)));
}

ApiKeys::Digest ApiKeys::digest(std::string_view key) {
  Digest result{};
  SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), result.data());
  return result;
}

bool ApiKeys::admit(const HttpRequest& request) const {
  if (digests_.empty()) return true;
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view authorization = request.header("authorization");
  const std::string_view bearer =
      lower_case(authorization).starts_with(kScheme) ? authorization.substr(kScheme.size()) : "";
  bool matched = false;
  for (const std::string_view key : {bearer, request.header("x-api-key")}) {
    // Digests have one length, so neither does a key's length show.
    const Digest given = digest(trim(key));
    for (const Digest& known : digests_) matched |= CRYPTO_memcmp(given.data(), known.data(), known.size()) == 0;
  }
  return matched;
}

std::optional<HttpResponse> apply_cors(const std::vector<std::string>& allowed_origins, HttpRequest& request) {
  const std::string origin(request.header("origin"));
  if (origin.empty()) return std::nullopt;
  const bool any = std::ranges::count(allowed_origins, "*") > 0;
  const bool allowed = any || std::ranges::count(allowed_origins, origin) > 0;
  HttpHeaders& headers = request.reply_headers;
  if (allowed) headers.emplace_back("Access-Control-Allow-Origin", any ? "*" : origin);
  if (!any) headers.emplace_back("Vary", "Origin");

  if (request.method != "OPTIONS" || request.header("access-control-request-method").empty()) return std::nullopt;
  if (!allowed) throw HttpError(400, "this origin is not in --allowed-origins");
  headers.emplace_back("Access-Control-Allow-Methods", "GET, HEAD, POST, OPTIONS");
  headers.emplace_back("Access-Control-Allow-Headers", request.header("access-control-request-headers"));
  headers.emplace_back("Access-Control-Max-Age", "600");
  return HttpResponse{.content_type = "text/plain"};
}

}  // namespace nibble
