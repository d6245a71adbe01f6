#include "plan/pruned_experts.h"

#include <algorithm>

#include "plan/tensor_names.h"

namespace nibble {
namespace {

// 0 if the headers do not show it.
int64_t stored_outputs(const MatrixSpec& router, const std::string& prefix, const TensorStore& store) {
  for (const Place& place : router.places) {
    for (const std::string_view suffix : {".weight", ".weight_packed", ".scales"}) {
      const Tensor* tensor = store.find(fmt::format("{}{}{}", prefix, place.module, suffix));
      if (tensor != nullptr && tensor->shape.size() == 2) return tensor->shape[suffix == ".scales" ? 1 : 0];
    }
  }
  return 0;
}

void keep_experts(ModelSpec& spec, MoeSpec& moe, int count) {
  moe.math.experts = count;
  moe.math.top_k = std::min(moe.math.top_k, count);
  MatrixSpec& router = spec.matrices[moe.router];
  router.rows = count;
  for (Place& place : router.places) place.shape.rows = count;
  for (const VectorId id : {moe.selection_bias, moe.expert_factors}) {
    if (id != kAbsent) spec.vectors[id].size = count;
  }
  for (const MatrixId id : {moe.experts.gate, moe.experts.up, moe.experts.down}) {
    if (id == kAbsent) continue;
    spec.matrices[id].copies = count;
    for (Place& place : spec.matrices[id].places) place.shape.experts = std::min(place.shape.experts, count);
  }
}

}  // namespace

void fit_pruned_experts(ModelSpec& spec, const TensorStore& store, FindingList& notes) {
  if (spec.decoder.bodies<MoeSpec>().empty()) return;
  const std::string prefix = find_decoder_prefix(store, spec);
  for (LayerSpec& layer : spec.decoder.layers) {
    for (BlockSpec& block : layer) {
      MoeSpec* moe = std::get_if<MoeSpec>(&block.body);
      if (moe == nullptr) continue;
      const MatrixSpec& router = spec.matrices[moe->router];
      const int64_t count = stored_outputs(router, prefix, store);
      RouterMath pruned = moe->math;
      pruned.experts = static_cast<int>(std::min<int64_t>(count, pruned.experts));
      if (count < 1 || count >= moe->math.experts || !pruned.groups_are_sound()) continue;
      notes.add(fmt::format("layer {} was pruned: its router has {} of the config's {} experts", router.layer, count,
                            moe->math.experts));
      keep_experts(spec, *moe, static_cast<int>(count));
    }
  }
}

}  // namespace nibble
