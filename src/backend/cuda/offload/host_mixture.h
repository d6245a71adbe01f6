#pragma once

#include <span>
#include <vector>

#include "backend/cuda/module.h"
#include "backend/cuda/offload/host_product.h"

// The CPU's part of a mixture of experts.
namespace nibble::cuda {

struct HostExpert {
  const MatrixView* gate = nullptr;  // the same as `up` if there is none
  const MatrixView* up = nullptr;
  const MatrixView* down = nullptr;
  bool one_input = false;  // those two have the same codes and columns
};

// One token's choice of one expert.
struct HostRow {
  const HostExpert* expert = nullptr;
  int token = 0;
  float weight = 0;
};

class HostMixture {
 public:
  struct Job {
    std::span<const HostRow> rows;  // those of an expert together
    const float* inputs = nullptr;  // [token, width], normalized
    float* sums = nullptr;          // likewise, to be added to
    int width = 0;
    Gating gating;
    bool weighs_input = false;
  };

  HostMixture(ThreadPool& pool, ForEach for_each) : pool_(pool), for_each_(for_each) {}

  void run(Job job);

 private:
  // Rows that share a read of their expert.
  struct Group {
    const HostExpert* expert = nullptr;
    int first = 0;
    int count = 0;
  };

  void run_wave(const Job& job);
  void open(const Job& job, const Group& group, int tile);
  void close(const Job& job, const Group& group, int tile);
  TileResults multiply(const MatrixView& matrix, int tile, const Group& group, int side);
  float* arranged(int64_t row, int side) { return &arranged_[(2 * row + side) * arranged_stride_]; }

  ThreadPool& pool_;
  ForEach for_each_;
  TileProduct* product_ = supported_tile_products().back();
  std::vector<Group> groups_;
  std::vector<float> storage_;
  float* arranged_ = nullptr;  // [row, gate or up]
  float* hidden_ = nullptr;
  int64_t arranged_stride_ = 0;
  int64_t hidden_stride_ = 0;
};

}  // namespace nibble::cuda
