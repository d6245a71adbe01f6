#pragma once

#include "server/http/http.h"

namespace nibble {

// The one line for a request that has ended.
void log_access(const HttpRequest& request, const Outcome& outcome);

}  // namespace nibble
