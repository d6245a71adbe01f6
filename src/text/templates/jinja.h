#pragma once

#include <chrono>
#include <cstddef>
#include <string>
#include <string_view>

#include "base/json.h"

// Jinja2 as transformers sets it up. A template is a program from a stranger, so it runs in a worker process, and
// throws WorkerDied if it goes beyond that process's limits. Any thread may call these.
namespace nibble {

inline constexpr std::chrono::seconds kMaxRenderTime{5};
inline constexpr size_t kMaxRenderedBytes = size_t{64} << 20;

void check_jinja_syntax(std::string_view source);
std::string render_jinja(std::string_view source, const Json& variables,
                         std::chrono::seconds processor_time = kMaxRenderTime);

}  // namespace nibble
