#pragma once

#include <string_view>

#include "base/json.h"

// The filters of Jinja2 and the string methods of Python that minijinja lacks, or has with other results.
namespace nibble {

// A list. A method's name begins with a dot.
Json builtin_names();
// The first of `positional` is what is filtered, or the string whose method this is.
Json call_builtin(std::string_view name, const Json& positional, const Json& keywords);

}  // namespace nibble
