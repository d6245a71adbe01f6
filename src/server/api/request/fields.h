#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "server/http/http_error.h"

namespace nibble {

// A request's body, or a field that holds JSON as text. It must be an object.
Json parse_body(std::string_view text, std::string_view source = "the request's body");

// Typed access to an object in a request. Null counts as absent, and a bad value is refused by its name. Like vLLM, it
// takes 5.0 and "5" for 5, and "true" and 1 for true.
class Fields {
 public:
  explicit Fields(const Json& object, std::string prefix = {}) : object_(object), prefix_(std::move(prefix)) {}

  bool has(const char* name) const;
  const Json& get(const char* name) const;
  // These two give null for an absent field.
  const Json& list(const char* name) const;
  const Json& object(const char* name) const;
  Fields inner(const char* name) const { return Fields(object(name), prefix_ + name + "."); }

  std::optional<bool> flag(const char* name) const;
  bool flag(const char* name, bool fallback) const { return flag(name).value_or(fallback); }
  std::optional<int> integer(const char* name, int low, int high = std::numeric_limits<int>::max()) const;
  std::optional<int64_t> integer64(const char* name) const;
  // Any 64 bits, signed or not.
  std::optional<uint64_t> bits(const char* name) const;
  std::optional<float> number(const char* name, double low, double high) const;
  std::optional<std::string> text(const char* name) const;
  // One string stands for a list of one.
  std::vector<std::string> texts(const char* name, size_t max_count, size_t max_bytes) const;
  std::vector<int32_t> tokens(const char* name, int vocab_size) const;

  [[noreturn]] void refuse_value(const char* name, std::string_view expected) const;

 private:
  const Json& object_;
  std::string prefix_;
};

std::vector<int32_t> read_tokens(const Json& list, const std::string& field, int vocab_size);

}  // namespace nibble
