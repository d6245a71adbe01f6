#pragma once

#include <span>
#include <vector>

#include "backend/vulkan/ops/all_reduce.h"
#include "backend/vulkan/storage.h"

namespace nibble::vulkan {

// Turns a step's logits, or its pooled rows, into what its rows want back. Only that reaches the host.
class Sampler {
 public:
  Sampler(Gpu& gpu, const AllReduce& all_reduce, const Program& program, const Storage& storage, int max_rows,
          const ScratchSizes& sizes);

  // Where a head is to put its logits, or a pooler its results.
  Rows results(int width) const { return {logits_, width}; }
  // These follow the head's product. The first also caps the logits.
  void find_best(Commands& commands, const LogitsOp& op, int rows) const;
  void draft(Commands& commands, const DraftOp& op, Address first_draft, int rows) const;

  void sample(const Sampling& sampling);
  StepOutput output() const;
  std::span<const int32_t> drafts() const {
    return {reinterpret_cast<const int32_t*>(drafts_.host), size_t{1} * max_rows_};
  }

  // On the GPU of every rank: the token of each row of the last sample(), and after max_rows of them the drafts.
  Address sampled() const { return sampled_.address; }

 private:
  // It grows to what a Sampling brings.
  struct Area {
    Memory memory = Memory::host;
    Allocation allocation;
    int64_t bytes = 0;
  };

  const Place& reserve(Area& area, int64_t bytes);
  void list_tasks(const Sampling& sampling);
  void upload(Commands& commands, const Sampling& sampling, SampleArgs& args);
  void join_logits(Commands& commands) const;
  void choose_tokens(Commands& commands, const Sampling& sampling, const Place& logits);
  std::span<const float> fetch(Commands& commands, const Place& from, int width, std::span<const int> rows);

  Gpu& gpu_;
  const AllReduce& all_reduce_;
  const Storage& storage_;
  int max_rows_;
  LogitsOp head_;
  int pooled_width_ = 0;
  Place logits_;
  Place joined_;
  Place best_;
  Place sampled_;
  // Shaders write these, and the top log-probabilities, straight to the host.
  Place tokens_;
  Place drafts_;
  Area top_logprobs_;
  Area staged_;
  Area received_{Memory::device};
  Area fetched_;
  std::vector<RowTask> tasks_;
  int whole_rows_ = 0;  // that need all their logits
  Ticket done_ = 0;
  StepOutput output_;
};

}  // namespace nibble::vulkan
