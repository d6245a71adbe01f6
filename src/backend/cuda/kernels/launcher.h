#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <unordered_set>
#include <vector>

namespace nibble::cuda {

// Throws an Error that says what was being done, unless the call succeeded.
void check(cudaError_t result, const char* doing);

struct GpuLimits {
  int multiprocessors = 0;
  int block_shared_bytes = 0;  // the most that one block may have
  bool hopper = false;         // kernels may overlap, and use wgmma and bulk copies (TMA)
  bool fp8 = false;            // the tensor cores multiply it

  // What a block may have if two are to share a multiprocessor, with room for what the system reserves for each.
  int half_shared_bytes() const { return block_shared_bytes / 2 - 1536; }
};

struct LaunchShape {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  bool together = false;  // the blocks wait for each other, so all must run at once
};

// Blocks that start early go wherever there is room, and two in one place take twice as long. So a kernel that has no
// more blocks than there are multiprocessors asks for too much shared memory to double up.
LaunchShape spread_out(const GpuLimits& limits, LaunchShape shape);

// Puts kernels on a stream. On Hopper each may start while those before it still run (programmatic dependent launch,
// PDL), so it must call await_earlier_kernels() before it ends, and until then read only what no running kernel may
// write.
class Launcher {
 public:
  Launcher(cudaStream_t stream, const GpuLimits& limits) : stream_(stream), limits_(limits) {}

  // What is put on it follows every launch so far.
  cudaStream_t stream() {
    release();
    return stream_;
  }
  const GpuLimits& limits() const { return limits_; }
  int64_t launches() const { return launches_ + (held_ ? 1 : 0); }

  template <class Args>
  void launch(void (*kernel)(Args), const LaunchShape& shape, Args args) {
    release();
    launch_untyped(reinterpret_cast<const void*>(kernel), shape, &args);
  }

  // Keeps a launch back until something else goes on the stream, as one that does more may yet take its place. It
  // takes the place of any that is held.
  template <class Args>
  void hold(void (*kernel)(Args), const LaunchShape& shape, const Args& args) {
    const auto bytes = std::as_bytes(std::span(&args, 1));
    held_ = {reinterpret_cast<const void*>(kernel), shape, {bytes.begin(), bytes.end()}};
  }
  bool holds() const { return held_.has_value(); }
  void release();

 private:
  struct HeldLaunch {
    const void* kernel = nullptr;
    LaunchShape shape;
    std::vector<std::byte> args;
  };

  void launch_untyped(const void* kernel, const LaunchShape& shape, void* args);
  void configure(const void* kernel);

  cudaStream_t stream_;
  GpuLimits limits_;
  int64_t launches_ = 0;
  std::optional<HeldLaunch> held_;
  std::unordered_set<const void*> configured_;
};

}  // namespace nibble::cuda
