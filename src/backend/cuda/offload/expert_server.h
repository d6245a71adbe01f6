#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <random>
#include <span>
#include <thread>

#include "backend/cuda/offload/expert_layer.h"

namespace nibble::cuda {

// The thread that answers the GPU's questions. It never calls CUDA, whose locks may be held by a thread that waits for
// the GPU, which waits for this one.
class ExpertServer {
 public:
  struct Options {
    int threads = 1;  // with the one that drives the GPU
    Precision precision = Precision::fast;
    double link_bandwidth = 0;
    float synthetic_repeats = -1;
  };

  ExpertServer(std::span<ExpertLayer> layers, const Mailbox& mailbox, const Options& options);
  ~ExpertServer();
  ExpertServer(const ExpertServer&) = delete;
  ExpertServer& operator=(const ExpertServer&) = delete;

  // Before a step is sent that will ask about every layer. The thread spins only while answers are due.
  void expect_step();
  // Returns once all have been given. Until the next step is expected, the layers are then the caller's.
  void await_answers();

 private:
  void serve();
  void answer(uint64_t question);
  void invent_choices(size_t layer, std::span<int32_t> choices, int per_token);
  void compute(const ExpertLayer& layer, int tokens, double work);

  std::span<ExpertLayer> layers_;
  Mailbox mailbox_;
  HostMixture mixture_;
  Options options_;
  double host_bandwidth_;
  std::vector<int> rows_;  // of each expert
  std::vector<HostRow> host_rows_;
  std::vector<std::vector<int32_t>> invented_;  // each layer's last choices
  std::mt19937 random_;

  std::mutex mutex_;
  std::condition_variable changed_;
  int due_steps_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace nibble::cuda
