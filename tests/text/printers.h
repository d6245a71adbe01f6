#pragma once

#include <array>
#include <ostream>

#include "text/reply/reply.h"

namespace nibble {

inline void PrintTo(const ReplyEvent& event, std::ostream* out) {
  constexpr std::array kNames = {"reasoning", "content", "call", "arguments"};
  *out << kNames.at(static_cast<size_t>(event.kind)) << " [" << event.text << "] ";
}

inline void PrintTo(const Reply& reply, std::ostream* out) {
  for (const ReplyEvent& event : reply.events) PrintTo(event, out);
  if (reply.end) *out << "end " << static_cast<int>(reply.end->reason);
}

}  // namespace nibble
