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

struct CpuMatrix;

// The memory behind a program's references.
struct Storage {
  Program program;
  std::vector<const CpuMatrix*> matrices;
  std::vector<Memory> buffers;  // always float32: activations are rounded only on their way into a product or the cache
  PoolShape pool_shape;
  std::byte* pool = nullptr;
  std::byte* host_pages = nullptr;  // each in one piece
};

struct Context {
  const Kernels& kernels;
  ThreadPool& pool;
  Precision precision;
  const Storage* storage = nullptr;

  const CpuMatrix* matrix(MatrixRef ref) const { return ref == kAbsent ? nullptr : storage->matrices[ref]; }
  const float* values(VectorRef ref) const {
    return ref == kAbsent ? nullptr : storage->program.vectors[ref].values.data();
  }
  int64_t stride(BufferRef ref) const { return storage->program.buffers[ref].width; }
  float* row(BufferRef ref, int64_t index) const {
    return reinterpret_cast<float*>(storage->buffers[ref].data()) + index * stride(ref);
  }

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

  // A step's sequences are in the order of their rows.
  static const StepSequence& sequence_of(const Step& step, int64_t row) {
    return *(std::ranges::upper_bound(step.sequences, row, {}, &StepSequence::first_row) - 1);
  }

  // Likewise body(sequence, token) for each row of a step.
  template <class Body>
  void for_each_row(const Step& step, int64_t floats, const Body& body) const {
    for_each(std::ssize(step.tokens), floats, [&](int64_t row, int) {
      const StepSequence& sequence = sequence_of(step, row);
      body(sequence, static_cast<int>(row) - sequence.first_row);
    });
  }

  // results = norm(inputs) * factor. They may be the same row.
  void normalize(const std::optional<Norm>& norm, const float* inputs, int64_t count, float factor,
                 float* results) const {
    if (norm) factor /= std::sqrt(kernels.sum_squares(inputs, count) / static_cast<float>(count) + norm->epsilon);
    if (const float* weight = norm ? values(norm->weight) : nullptr) {
      for (int64_t at = 0; at < count; ++at) results[at] = inputs[at] * factor * weight[at];
    } else {
      for (int64_t at = 0; at < count; ++at) results[at] = inputs[at] * factor;
    }
  }
};

}  // namespace nibble::cpu
