#pragma once

#include <array>
#include <functional>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "plan/program/program.h"

namespace nibble {

// The calls of each pass.
class BoundOps {
 public:
  // Pairs each op with the overload of runner.run() that takes it. So a new kind of op can reach one backend at a time,
  // and the others refuse it by name. The program must outlive this.
  template <class Runner>
  BoundOps(const Program& program, Runner& runner, std::string_view device) {
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto bind = [&]<class Kind>(const Kind& op) {
        if constexpr (requires { runner.run(op); }) {
          calls_[pass].emplace_back([&runner, &op] { runner.run(op); });
        } else {
          fail("this model needs the op '{}', which nibble does not have for {}. Choose another --device", Kind::kName,
               device);
        }
      };
      for (const Op& op : *program.passes()[pass]) std::visit(bind, op);
    }
  }

  void run(Pass pass) const {
    for (const auto& call : calls_[static_cast<size_t>(pass)]) call();
  }

 private:
  std::array<std::vector<std::function<void()>>, kPasses> calls_;
};

}  // namespace nibble
