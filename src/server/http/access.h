#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "server/http/http.h"

namespace nibble {

class ApiKeys {
 public:
  // With none, every request is let in.
  explicit ApiKeys(const std::vector<std::string>& keys);

  // Takes the same time however much of a key is right.
  bool admit(const HttpRequest& request) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest digest(std::string_view key);

  std::vector<Digest> digests_;
};

// Adds the CORS headers for an allowed origin, and answers or refuses a preflight request.
std::optional<HttpResponse> apply_cors(const std::vector<std::string>& allowed_origins, HttpRequest& request);

}  // namespace nibble
