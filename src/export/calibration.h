#pragma once

#include <map>
#include <memory>
#include <span>
#include <vector>

#include "base/os/thread_pool.h"
#include "plan/load_plan.h"

namespace nibble {

// Sums over the text, for one input that some matrices share.
struct InputMoments {
  int size = 0;
  std::vector<float> squares;   // of each of its values
  std::vector<float> products;  // of each two, as the upper triangle of [size, size]: GPTQ's Hessian. Or none
};

// Takes a text through a model on the CPU, with one layer in memory at a time.
class Calibration {
 public:
  // By the matrices that read each. It lacks those whose inputs stay within an op, such as an expert's last.
  using Inputs = std::map<MatrixId, std::shared_ptr<InputMoments>>;

  // Throws an Error if the model's layers cannot run apart. The plan and the windows must outlive this.
  Calibration(const LoadPlan& plan, std::span<const std::vector<int32_t>> windows, bool with_products,
              ThreadPool& pool);

  // Runs the layers up to that one, which must be later than the last.
  Inputs advance_to(int layer);

 private:
  Inputs run_layer(bool measures);

  const LoadPlan& plan_;
  std::span<const std::vector<int32_t>> windows_;
  bool with_products_;
  ThreadPool& pool_;
  int layer_ = kAbsent;                        // the next
  std::vector<std::vector<float>> residuals_;  // for each window
};

}  // namespace nibble
