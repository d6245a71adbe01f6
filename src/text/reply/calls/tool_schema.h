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

// Between tags, a string is written raw and anything else as a literal, so "12" is a number only if the schema takes
// one.
class ParameterType {
 public:
  ParameterType(const Json& tools, std::string_view name, const std::string& key);

  Json read(std::string_view text) const;
  // Whether a value that begins so is a string, however it goes on.
  bool is_string(std::string_view beginning) const;

 private:
  bool allows(std::string_view type) const;

  std::vector<std::string> types_;
};

}  // namespace nibble
