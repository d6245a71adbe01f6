#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/memory.h"
#include "base/numbers.h"
#include "base/os/thread_pool.h"

// What all the ops share.
namespace nibble::cpu {

struct CpuVector final : Vector {
  std::vector<float> values;
};

// Always float32: activations are rounded only on their way into a product or the cache.
struct CpuBuffer final : Buffer {
  int64_t width = 0;
  Memory memory;
};

inline const float* values_of(const Vector* vector) {
  return vector == nullptr ? nullptr : static_cast<const CpuVector*>(vector)->values.data();
}

inline int64_t stride_of(const Buffer* buffer) { return static_cast<const CpuBuffer*>(buffer)->width; }

inline float* row_of(const Buffer* buffer, int64_t row) {
  return reinterpret_cast<float*>(static_cast<const CpuBuffer*>(buffer)->memory.data()) + row * stride_of(buffer);
}

struct Context {
  const Kernels& kernels;
  ThreadPool& pool;
  Precision precision;

  // Calls body(index, thread) for each of `count` items of about `floats` values each, in tasks that are large enough
  // to be worth another thread.
  template <class Body>
  void for_each(int64_t count, int64_t floats, const Body& body) const {
    constexpr int64_t kFloatsPerTask = 8192;
    const int64_t grain = ceil_div(kFloatsPerTask, std::max<int64_t>(floats, 1));
    pool.for_each(ceil_div(count, grain), [&](int64_t task, int thread) {
      for (int64_t index = task * grain; index < std::min(count, (task + 1) * grain); ++index) body(index, thread);
    });
  }

  // results = norm(values) * factor. They may be the same row.
  void normalize(const std::optional<Norm>& norm, const float* values, int64_t count, float factor,
                 float* results) const {
    if (norm) factor /= std::sqrt(kernels.sum_squares(values, count) / static_cast<float>(count) + norm->epsilon);
    if (const float* weight = norm ? values_of(norm->weight) : nullptr) {
      for (int64_t at = 0; at < count; ++at) results[at] = values[at] * factor * weight[at];
    } else {
      for (int64_t at = 0; at < count; ++at) results[at] = values[at] * factor;
    }
  }
};

}  // namespace nibble::cpu
