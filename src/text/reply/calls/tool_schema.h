#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/json.h"

// What a request's list of tools says about the calls in a reply.
namespace nibble {

std::vector<std::string_view> tool_names(const Json& tools);
bool has_tool(const Json& tools, std::string_view name);
bool has_strict_tool(const Json& tools);
// Without a namespace that the model put before a tool's name, as in "functions.f".
std::string_view offered_name(const Json& tools, std::string_view name);

bool has_parameters(const Json& tools, std::string_view name);
bool has_parameter(const Json& tools, std::string_view name, const std::string& key);
// A string is written raw and anything else as a literal, so "12" is a number only if the schema takes one.
Json typed_value(std::string_view raw, const Json& tools, std::string_view name, const std::string& key);

}  // namespace nibble
