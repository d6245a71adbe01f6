#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "plan/program/ops.h"

namespace nibble {

// Pairs each op with the overload of runner.run() that takes it. So a new kind of op can reach one backend at a time,
// and the others refuse it by name. The ops must outlive the calls.
template <class Runner>
std::vector<std::function<void()>> bind_ops(const std::vector<Op>& ops, Runner& runner, std::string_view device) {
  std::vector<std::function<void()>> calls;
  const auto bind = [&]<class Kind>(const Kind& op) {
    if constexpr (requires { runner.run(op); }) {
      calls.emplace_back([&runner, &op] { runner.run(op); });
    } else {
      fail("this model needs the op '{}', which nibble does not have for {}. Choose another --device", Kind::kName,
           device);
    }
  };
  for (const Op& op : ops) std::visit(bind, op);
  return calls;
}

}  // namespace nibble
