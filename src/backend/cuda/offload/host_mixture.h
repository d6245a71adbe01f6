#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/offload/host_product.h"
#include "base/os/thread_pool.h"

// The CPU's part of a mixture of experts.
namespace nibble::cuda {

struct HostExpert {
  HostExpert() = default;
  // Without a gate, `up` is given as both.
  HostExpert(const MatrixView& gate_view, const MatrixView& up_view, const MatrixView& down_view)
      : gate(gate_view), up(up_view), down(down_view), column_of_hidden(columns_of_inputs(down)) {}

  bool gated() const { return gate.units != up.units; }

  MatrixView gate;
  MatrixView up;
  MatrixView down;
  std::vector<int32_t> column_of_hidden;
};

// One token's choice of one expert.
struct HostRow {
  const HostExpert* expert = nullptr;
  int token = 0;
  float weight = 0;
};

// A token's experts take about 0.1 ms, so the threads meet only once, between the ups and the downs.
class HostMixture {
 public:
  struct Job {
    std::span<const HostRow> rows;  // those of an expert together
    const float* inputs = nullptr;  // [token, width], normalized
    float* sums = nullptr;          // likewise
    int tokens = 0;
    int width = 0;
    Gating gating;
    bool weighs_input = false;
  };

  // The threads are its own, as it works while its rank's may cut an image into patches.
  HostMixture(int threads, Precision precision) : precision_(precision), pool_(threads), own_(threads) {}

  // There is at least one row.
  void run(Job job);

 private:
  // Rows that share a read of their expert.
  struct Group {
    const HostExpert* expert = nullptr;
    int first = 0;
    int count = 0;
  };

  // A token, arranged for the matrices that are like this one.
  struct Input {
    const MatrixView* matrix = nullptr;
    int token = 0;
    float factor = 1;
  };

  // A row's arranged inputs, by their numbers in the storage.
  using Sources = std::array<int, 3>;
  static constexpr int kGate = 0;
  static constexpr int kUp = 1;
  static constexpr int kDown = 2;

  // A thread rounds the arranged rows that it needs for itself, which is quicker than to meet the others again.
  struct alignas(64) RoundedRows {
    std::vector<RoundedUnit> units;
    std::vector<int64_t> waves;  // in which each was rounded
  };

  void plan_wave(const Job& job);
  int find_input(const Input& wanted);
  void open(const Job& job, size_t index, int tile, RoundedRows& own) const;
  void close(const Job& job, int tile, bool clears, RoundedRows& own) const;
  TileResults multiply(const MatrixView& matrix, int role, int tile, const Group& group, const std::byte* next,
                       RoundedRows& own) const;
  float* arranged(int64_t number) const { return arranged_ + number * stride_; }

  Precision precision_;
  ThreadPool pool_;
  TileKernels kernels_ = supported_tile_kernels().back();
  std::vector<RoundedRows> own_;  // of each thread
  int64_t wave_ = 0;
  std::vector<Group> groups_;
  std::vector<Input> inputs_;
  std::vector<int> last_input_;  // of each token
  std::vector<Sources> sources_;
  int hidden_tiles_ = 0;
  std::vector<float> storage_;
  float* arranged_ = nullptr;
  int64_t stride_ = 0;
};

}  // namespace nibble::cuda
