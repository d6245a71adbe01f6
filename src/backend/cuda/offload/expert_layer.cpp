#include "backend/cuda/offload/expert_layer.h"

#include <algorithm>

namespace nibble::cuda {

ExpertLayer::ExpertLayer(const MoeOp& op, const Storage& storage, MatrixView* views)
    : op_(&op),
      views_(views),
      matrices_(op.experts.size()),
      host_experts_(op.experts.size()),
      moves_(allocate_pinned(3 * std::ssize(op.experts) * int64_t{sizeof(MatrixMove)})) {
  for (int index = 0; index < std::ssize(op.experts); ++index) {
    const std::optional<Expert>& expert = op.experts[index];
    if (!expert) continue;
    const GpuMatrix* up = storage.matrices[expert->up];
    const GpuMatrix* gate = expert->gate == kAbsent ? up : storage.matrices[expert->gate];
    const GpuMatrix* down = storage.matrices[expert->down];
    present_.push_back(index);
    matrices_[index] = {gate, up, down};
    host_experts_[index] = {&gate->host->view, &up->host->view, &down->host->view,
                            gate->view.layout.codes == up->view.layout.codes && gate->view.cols == up->view.cols &&
                                gate->view.column_order == up->view.column_order};
    slot_bytes_ = std::max(slot_bytes_, (gate == up ? 0 : gate->host->bytes) + up->host->bytes + down->host->bytes);
  }
}

void ExpertLayer::give_cache(std::byte* cache, int slots) {
  cache_ = cache;
  slots_ = ExpertSlots(static_cast<int>(matrices_.size()), slots);
}

void ExpertLayer::add_move(int expert, std::byte* to) {
  const std::array<const GpuMatrix*, 3>& own = matrices_[expert];
  for (size_t role = 0; role < own.size(); ++role) {
    // An up that is its own gate is copied once.
    const int64_t bytes = role == 0 && own[0] == own[1] ? 0 : own[role]->host->bytes;
    move_list()[move_count_++] = {own[role]->host->view.units, to, views_ + role * matrices_.size() + expert, bytes};
    to += bytes;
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
