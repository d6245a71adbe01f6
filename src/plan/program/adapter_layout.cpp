#include "plan/program/adapter_layout.h"

#include <algorithm>

namespace nibble {

AdapterLayout::AdapterLayout(const Program& program, std::vector<LoraFactors> sized, int slot_count, CodeKind kind)
    : slots(slot_count), codes(kind), factors(std::move(sized)) {
  int64_t elements = 0;
  for (LoraFactors& own : factors) {
    own.a_offset = elements;
    elements = own.end();
    max_rank = std::max(max_rank, own.rank);
  }
  slot_bytes = elements * element_bytes();

  int siblings = 2;
  const auto make_room = [&](MatrixRef up, int choices) {
    gated_width = std::max(gated_width, choices * 2 * first_value_column(factors[up].outputs));
  };
  for (const ProjectOp* op : program.all<ProjectOp>()) siblings = std::max<int>(siblings, std::ssize(op->matrices));
  for (const GatedOp* op : program.all<GatedOp>()) {
    if (adapts(op->gate) || adapts(op->up)) make_room(op->up, 1);
  }
  for (const MoeOp* op : program.all<MoeOp>()) {
    const int choices = op->choices();
    siblings = std::max(siblings, 2 * choices);
    if (!adapts(*op, &Expert::gate) && !adapts(*op, &Expert::up)) continue;
    for (const std::optional<Expert>& expert : op->experts) {
      if (expert) make_room(expert->up, choices);
    }
  }
  low_width = siblings * max_rank;
}

bool AdapterLayout::adapts(const MoeOp& op, MatrixRef Expert::* which) const {
  return std::ranges::any_of(op.experts,
                             [&](const std::optional<Expert>& expert) { return expert && adapts((*expert).*which); });
}

}  // namespace nibble
