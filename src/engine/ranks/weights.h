#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "base/os/thread_pool.h"
#include "plan/work_shape.h"

namespace nibble {

// One rank's share of a plan, in a device's memory.
class Weights {
 public:
  Weights(const LoadPlan& plan, int rank, Backend& backend, ThreadPool& pool);

  // Null for an expert that lives on other ranks.
  const Matrix* matrix(MatrixId id, int expert = 0) const { return matrices_[id][expert]; }
  const Encodings& encodings() const { return encodings_; }

  std::vector<float> read_vector(VectorId id) const;
  CacheScales read_cache_scales(int layer) const;

 private:
  struct Job;

  std::vector<Job> jobs_for(MatrixId id) const;
  void prepare(Job& job, int column_multiple) const;
  void load(std::vector<Job>& jobs, Backend& backend, ThreadPool& pool);
  bool head_repeats_embedding() const;

  const LoadPlan& plan_;
  const RankShard& shard_;
  std::vector<std::vector<const Matrix*>> matrices_;
  Encodings encodings_;
  std::vector<std::unique_ptr<const Transforms>> transforms_;  // backends tell shared rotations by their address
};

}  // namespace nibble
