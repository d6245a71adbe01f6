#include "plan/program/bytes_read.h"

#include <cmath>

#include "base/overloaded.h"

namespace nibble {

double bytes_read(const Program& program, const DeviceCosts& costs, int batch, int depth, double head_share) {
  double bytes = 0;
  const auto read = [&](const std::vector<MatrixRef>& matrices, double share) {
    for (const MatrixRef matrix : matrices) {
      const Encoding& encoding = program.matrices[matrix].encoding;
      bytes += share * static_cast<double>(encoding.rows * encoding.bytes_per_row());
    }
  };
  const Overloaded count{[&](const ProjectOp& op) { read(op.matrices, 1); },
                         [&](const GatedOp& op) { read({op.gate, op.up}, 1); },
                         [&](const LogitsOp& op) { read({op.head}, head_share); },
                         [&](const AttentionOp& op) {
                           const auto page = static_cast<double>(costs.page_bytes(program.caches[op.cache]));
                           bytes += page / kPageTokens * batch * (depth + 1 - op.math.mask.first_visible(depth));
                         },
                         [&](const MoeOp& op) {
                           const double chosen =
                               1 - std::pow(1 - static_cast<double>(op.router.top_k) / op.router.experts, batch);
                           for (const std::optional<Expert>& expert : op.experts) {
                             if (expert) read({expert->gate, expert->up, expert->down}, chosen);
                           }
                         },
                         [](const auto& /*reads_only_its_rows*/) {}};
  for (const Op& op : program.ops) std::visit(count, op);
  return bytes;
}

}  // namespace nibble
