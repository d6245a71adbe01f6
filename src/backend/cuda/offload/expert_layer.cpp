#include "backend/cuda/offload/expert_layer.h"

#include <algorithm>
#include <numeric>

namespace nibble::cuda {

ExpertLayer::ExpertLayer(const MoeOp& op, const Storage& storage, MatrixView* views)
    : op_(&op),
      views_(views),
      entries_(op.experts.size()),
      moves_(allocate_pinned(3 * std::ssize(op.experts) * int64_t{sizeof(MatrixMove)})) {
  for (int index = 0; index < std::ssize(op.experts); ++index) {
    const std::optional<Expert>& expert = op.experts[index];
    if (!expert) continue;
    const GpuMatrix* up = storage.matrices[expert->up];
    const GpuMatrix* gate = expert->gate == kAbsent ? up : storage.matrices[expert->gate];
    const GpuMatrix* down = storage.matrices[expert->down];
    present_.push_back(index);
    Entry& entry = entries_[index] = {{gate->host->view, up->host->view, down->host->view},
                                      {gate == up ? 0 : gate->host->bytes, up->host->bytes, down->host->bytes}};
    // On the GPU, equal orders have one address.
    if (gate->view.column_order == up->view.column_order) entry.views.gate.column_order = entry.views.up.column_order;
    slot_bytes_ = std::max(slot_bytes_, std::reduce(entry.bytes.begin(), entry.bytes.end()));
  }
}

void ExpertLayer::give_cache(std::byte* cache, int slots) {
  cache_ = cache;
  slots_ = ExpertSlots(static_cast<int>(entries_.size()), slots);
}

void ExpertLayer::add_move(int expert, std::byte* to) {
  const auto& [own, bytes] = entries_[expert];
  for (size_t role = 0; const MatrixView* matrix : {&own.gate, &own.up, &own.down}) {
    move_list()[move_count_++] = {matrix->units, to, views_ + role * entries_.size() + expert, bytes[role]};
    to += bytes[role++];
  }
}

void ExpertLayer::copy_moves(cudaStream_t stream) const {
  MatrixMove run;
  const auto copy_run = [&] {
    if (run.bytes == 0) return;
    check(cudaMemcpyAsync(run.to, run.from, run.bytes, cudaMemcpyHostToDevice, stream), "uploading experts");
  };
  for (const MatrixMove& move : moves()) {
    if (move.from == run.from + run.bytes && move.to == run.to + run.bytes) {
      run.bytes += move.bytes;
    } else {
      copy_run();
      run = move;
    }
  }
  copy_run();
}

}  // namespace nibble::cuda
