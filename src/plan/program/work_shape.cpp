#include "plan/program/work_shape.h"

#include <algorithm>

#include "base/overloaded.h"

namespace nibble {
namespace {

template <class Value>
void raise(Value& most, int64_t value) {
  most = static_cast<Value>(std::max<int64_t>(most, value));
}

bool has_fewer_heads(const LatentMath& one, const LatentMath& other) { return one.heads < other.heads; }

}  // namespace

WorkShape work_shape(const Program& program) {
  WorkShape work;
  for (const ProgramMatrix& matrix : program.matrices) {
    raise(work.product_cols, matrix.encoding.cols);
    work.transforms = work.transforms || matrix.has_transforms;
  }
  const auto encoding = [&](MatrixRef matrix) {
    return matrix == kAbsent ? Encoding{} : program.matrices[matrix].encoding;
  };
  const auto measure_head = [&](const LogitsOp& op) {
    raise(work.hidden, encoding(op.head).inputs);
    raise(work.vocab, encoding(op.head).rows);
    raise(work.whole_vocab, op.vocab);
  };
  const Overloaded measure{
      [&](const ProjectOp& op) {
        int64_t rows = 0;
        for (const MatrixRef matrix : op.matrices) rows += encoding(matrix).rows;
        raise(work.product_rows, rows);
      },
      [&](const GatedOp& op) { raise(work.product_rows, encoding(op.gate).rows + encoding(op.up).rows); },
      [&](const AttentionOp& op) {
        raise(work.q_heads, op.math.q_heads);
        raise(work.q_width, op.math.output_width());
        raise(work.head_dim, op.math.head_dim);
      },
      [&](const LatentAttentionOp& op) { work.latent = std::max(work.latent, op.math, has_fewer_heads); },
      [&](const RecurrentOp& op) { work.recurrent = op.math; },
      [&](const MoeOp& op) {
        raise(work.hidden, op.width);
        raise(work.experts, op.router.experts);
        raise(work.top_k, op.router.top_k + std::ssize(op.experts) - op.router.experts);
        for (const std::optional<Expert>& expert : op.experts) {
          if (!expert) continue;
          // A rotation of their output can make the first two wider than the down projection's input.
          raise(work.expert_width,
                std::max({encoding(expert->gate).rows, encoding(expert->up).rows, encoding(expert->down).cols}));
        }
      },
      measure_head,
      [&](const DraftOp& op) { measure_head(op.logits); },
      [&](const PoolOp& op) { raise(work.pooled_width, op.width); },
      [](const auto& /*needs_no_scratch*/) {}};
  for (const std::vector<Op>* ops : program.passes()) {
    for (const Op& op : *ops) std::visit(measure, op);
  }
  return work;
}

}  // namespace nibble
