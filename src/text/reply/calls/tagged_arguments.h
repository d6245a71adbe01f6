#pragma once

#include <optional>
#include <string_view>

#include "base/json.h"
#include "text/reply/calls/call_syntax.h"

// Arguments whose values stand unquoted between tags: Qwen's <parameter=k>1</parameter> and its kin, and GLM's
// <arg_key>k</arg_key><arg_value>1</arg_value>.
namespace nibble {

// Takes <WORD=name> or <WORD name="name">, and gives the name. Takes nothing if that is not next.
std::optional<std::string_view> take_named_tag(std::string_view& text, std::string_view word);

// Whether a tag comes next that ends a call or begins another.
bool at_call_boundary(std::string_view text, const CallTags& tags);

// Takes as many arguments as there are. If `lenient`, the reply is complete, so a closing tag that is not there will
// not come.
std::optional<Json> take_tagged_arguments(std::string_view& text, const CallTags& tags, const Json& tools,
                                          std::string_view name, bool lenient);

}  // namespace nibble
