#pragma once

#include <string_view>

#include "base/json.h"
#include "base/log/log.h"

namespace nibble {

// Whether each line is a JSON object. Call it before other threads log.
void set_json_log(bool json);
bool log_is_json();

// As text, `fields` follow the message as key=value (logfmt). JSON has `in_message` as fields too.
void log_fields(LogLevel level, std::string_view message, const Json& in_message, const Json& fields);

}  // namespace nibble
