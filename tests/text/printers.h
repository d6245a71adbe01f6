#pragma once

#include <ostream>

#include "text/reply/reply.h"

namespace nibble {

inline void PrintTo(const Reply& reply, std::ostream* out) {
  *out << "reasoning [" << reply.reasoning << "] content [" << reply.content << "]";
  for (const ToolCall& call : reply.calls) *out << " " << call.name << call.arguments;
}

}  // namespace nibble
