#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "base/json.h"
#include "text/reply/calls/call_syntax.h"
#include "text/reply/calls/cursor.h"
#include "text/reply/calls/tool_schema.h"

// Arguments whose values stand unquoted between tags: Qwen's <parameter=k>1</parameter> and its kin, and GLM's
// <arg_key>k</arg_key><arg_value>1</arg_value>.
namespace nibble {

// Takes <WORD=name> or <WORD name="name">, and gives the name. Takes nothing if that is not next.
std::optional<std::string_view> take_named_tag(Cursor& in, std::string_view word);

// Whether a tag comes next that ends a call or begins another.
bool at_call_boundary(Cursor& in, const CallTags& tags);

// Reads as many arguments as there are, and writes them as the members of a JSON object. A string is written as it
// comes, and any other value when it ends.
class TaggedArguments {
 public:
  // The tags and the tools must outlive it.
  TaggedArguments(const CallTags& tags, const Json& tools, std::string function)
      : tags_(tags), tools_(tools), function_(std::move(function)) {}

  Reading step(Cursor& in, std::string& json);

 private:
  struct Value {
    std::string_view close;
    ParameterType type;
    std::string text;
    bool holds_close = false;  // a closing tag that did not end it
    size_t written = 0;        // of a string, without its padding
  };

  Reading read_key(Cursor& in, std::string& json);
  Reading read_tag(Cursor& in, std::string& json);
  Reading read_from_call_end(Cursor& in, std::string& json);
  bool take_end_of_value(Cursor& in) const;
  bool at_next_argument(Cursor& in) const;
  std::string_view unpadded(bool drop_line_end) const;
  void write_string(std::string_view text, std::string& json);
  Reading extend_value(const Cursor& in, std::string_view text, std::string& json);
  Reading end_value(const Cursor& in, bool closed, std::string& json);

  const CallTags& tags_;
  const Json& tools_;
  std::string function_;
  std::set<std::string, std::less<>> keys_;
  std::optional<Value> value_;
};

}  // namespace nibble
