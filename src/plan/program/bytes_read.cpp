#include "plan/program/bytes_read.h"

#include <cmath>

#include "base/overloaded.h"

namespace nibble {

double bytes_read(const Program& program, const DeviceCosts& costs, int batch, int depth, double head_share) {
  double bytes = 0;
  const auto read = [&](const std::vector<MatrixRef>& matrices, double share) {
    for (const MatrixRef matrix : matrices) {
      if (matrix == kAbsent) continue;
      const Encoding& encoding = program.matrices[matrix].encoding;
      bytes += share * static_cast<double>(encoding.rows * encoding.bytes_per_row());
    }
  };
  const auto read_cache = [&](const KvCache& cache) {
    const auto page = static_cast<double>(costs.page_bytes(cache));
    bytes += page / kPageTokens * batch * (depth + 1 - cache.mask.first_visible(depth));
  };
  const Overloaded count{
      [&](const ProjectOp& op) { read(op.matrices, 1); },
      [&](const GatedOp& op) { read({op.gate, op.up}, 1); },
      [&](const LogitsOp& op) { read({op.head}, head_share); },
      [&](const AttentionOp& op) { read_cache(program.caches[op.cache]); },
      [&](const LatentAttentionOp& op) {
        read_cache(program.caches[op.cache]);
        const LatentMath& math = op.math;
        bytes += code_bits(costs.decoded_codes()) / 8.0 * math.heads * math.rank * (math.free_dim + math.value_dim);
      },
      [&](const RecurrentOp& op) {
        const RecurrentMath& math = op.math;
        const int floats = 2 * math.key_dim * math.value_width() + math.taps * math.channels();
        bytes += 4.0 * floats * batch;
      },
      [&](const MoeOp& op) {
        const double chosen = 1 - std::pow(1 - static_cast<double>(op.router.top_k) / op.router.experts, batch);
        for (int index = 0; const std::optional<Expert>& expert : op.experts) {
          const bool routed = index++ < op.router.experts;
          if (expert) read({expert->gate, expert->up, expert->down}, routed ? chosen : 1);
        }
      },
      [](const auto& /*reads_only_its_rows*/) {}};
  for (const Op& op : program.ops) std::visit(count, op);
  return bytes;
}

}  // namespace nibble
