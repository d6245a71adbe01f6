#include "text/client_json.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "base/error.h"

namespace nibble {

Json parse_client_json(std::string_view text, std::string_view source) {
  std::vector<int> key_counts = {0};
  int items = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      in_string = c != '"';
      i += c == '\\' ? 1 : 0;
      continue;
    }
    in_string = c == '"';
    if ((in_string || c == '{' || c == '[') && ++items > kMaxStringsAndContainers) {
      fail("{} has more than {} strings, lists and objects", source, kMaxStringsAndContainers);
    }
    if (c == '{') key_counts.push_back(0);
    if (c == '}' && key_counts.size() > 1) key_counts.pop_back();
    if (c == ':' && ++key_counts.back() > kMaxKeysInObject) {
      fail("{} has an object with more than {} keys", source, kMaxKeysInObject);
    }
  }
  return parse_json(text, source);
}

}  // namespace nibble
