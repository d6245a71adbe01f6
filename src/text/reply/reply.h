#pragma once

#include <string>
#include <vector>

namespace nibble {

struct ToolCall {
  std::string name;
  std::string arguments;  // a JSON object

  bool operator==(const ToolCall&) const = default;
};

// What a model said, or the part of it that has just become certain, without its markup.
struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> calls;

  bool empty() const { return reasoning.empty() && content.empty() && calls.empty(); }
  bool operator==(const Reply&) const = default;

  Reply& operator+=(const Reply& more) {
    reasoning += more.reasoning;
    content += more.content;
    calls.insert(calls.end(), more.calls.begin(), more.calls.end());
    return *this;
  }
};

}  // namespace nibble
