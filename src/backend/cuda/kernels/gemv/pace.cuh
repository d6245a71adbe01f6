#pragma once

#include "backend/cuda/kernels/common.cuh"

namespace nibble::cuda {

// Keeps a block's prefetches to about the rate of memory. Nothing says when they are done, and a queue of them would
// hold up the loads that something waits for.
class Pace {
 public:
  // Whether the block may now ask for so many more bytes. The whole warp takes part, and pauses if not.
  __device__ __forceinline__ bool allows(int bytes) {
    constexpr uint32_t kBytesPerClock = 12;
    const auto now = static_cast<uint32_t>(clock());
    if (__any_sync(kAllLanes, now - last_ < wait_)) {
      __nanosleep(30);
      return false;
    }
    last_ = now;
    wait_ = bytes / kBytesPerClock;
    return true;
  }

 private:
  uint32_t last_ = 0;
  uint32_t wait_ = 0;
};

}  // namespace nibble::cuda
