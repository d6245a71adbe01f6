#pragma once

#include <string>

#include "base/json.h"

namespace nibble {

// Tools as TypeScript declarations, the form that Kimi K2.5 was trained on and that its template takes as
// `tools_ts_str`. Empty if there are none, or if a schema has no such form; the template then shows their JSON.
std::string typescript_tools(const Json& tools);

}  // namespace nibble
