#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "base/os/thread_pool.h"
#include "plan/load_plan.h"

namespace nibble {

// Loads what one rank's program needs: its matrices into a device's memory, and the rest into the program itself.
class Weights {
 public:
  Weights(const LoadPlan& plan, int rank, Program& program, Backend& backend, ThreadPool& pool);

  // By MatrixRef.
  std::span<const Matrix* const> matrices() const { return matrices_; }

 private:
  struct Job;

  const LoadPlan& plan_of(bool drafter) const { return drafter ? *plan_.drafter : plan_; }
  void load_matrices(Program& program, Backend& backend, ThreadPool& pool);
  void prepare(Job& job, int column_multiple) const;
  void load(std::vector<Job>& jobs, Backend& backend, ThreadPool& pool);
  bool head_repeats_embedding() const;
  std::vector<float> read_vector(const ProgramVector& vector) const;

  const LoadPlan& plan_;
  const RankShard& shard_;
  std::vector<const Matrix*> matrices_;
  std::vector<std::unique_ptr<const Transforms>> transforms_;  // backends tell shared rotations by their address
};

}  // namespace nibble
