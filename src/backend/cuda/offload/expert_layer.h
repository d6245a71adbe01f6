#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/cuda/gpu.h"
#include "backend/cuda/kernels/moe/mailbox.h"
#include "backend/cuda/offload/expert_slots.h"
#include "backend/cuda/offload/host_mixture.h"
#include "backend/cuda/storage.h"

namespace nibble::cuda {

// A MoeOp whose experts are in host memory, and its part of the GPU's cache of them.
class ExpertLayer {
 public:
  // `views` are the op's on the GPU: the gates, then the ups, then the downs.
  ExpertLayer(const MoeOp& op, const Storage& storage, MatrixView* views);

  const MoeOp& op() const { return *op_; }
  // Those that this rank has.
  std::span<const int> experts() const { return present_; }
  int64_t slot_bytes() const { return slot_bytes_; }
  int64_t all_bytes() const { return slot_bytes_ * std::ssize(present_); }
  const HostExpert& host_expert(int expert) const { return entries_[expert].views; }

  void give_cache(std::byte* cache, int slots);
  const std::byte* cache() const { return cache_; }
  ExpertSlots& slots() { return slots_; }

  // The list is in host memory that the GPU reads, and stays as it is until it is begun again.
  void begin_moves() { move_count_ = 0; }
  void add_move(int expert, std::byte* to);
  void add_move_to_slot(int expert) { add_move(expert, cache_ + slots_.slot_of(expert) * slot_bytes_); }
  MatrixMove* move_list() const { return reinterpret_cast<MatrixMove*>(moves_.get()); }
  std::span<const MatrixMove> moves() const { return {move_list(), move_count_}; }
  // By the copy engine.
  void copy_moves(cudaStream_t stream) const;

 private:
  struct Entry {
    HostExpert views;
    std::array<int64_t, 3> bytes{};  // of the gate, up and down. An up that is its own gate counts once
  };

  const MoeOp* op_;
  MatrixView* views_;
  std::vector<Entry> entries_;
  std::vector<int> present_;
  int64_t slot_bytes_ = 0;
  std::byte* cache_ = nullptr;
  ExpertSlots slots_{0, 0};
  PinnedBytes moves_;
  size_t move_count_ = 0;
};

}  // namespace nibble::cuda
