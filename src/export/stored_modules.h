#pragma once

#include <string>
#include <vector>

#include "base/os/thread_pool.h"
#include "plan/load_plan.h"

namespace nibble {

// A module as it is to be written. One that fuses several matrices stays so, but experts leave their stacks, as no
// quantized format that others read keeps those.
struct StoredModule {
  struct Part {
    MatrixId id = kAbsent;
    int expert = 0;
    const QuantMatrix* matrix = nullptr;
  };

  std::string name;
  std::string source;  // its name in the checkpoint, which a stack's experts share
  bool stacked = false;
  std::vector<Part> parts;           // their rows follow one another
  const MatrixSpec* spec = nullptr;  // of the first
  int64_t rows = 0;

  int64_t cols() const { return spec->cols; }
  bool is_embedding() const { return spec->places.front().shape.kind == ModuleClass::embedding; }
  bool is_plain() const;  // dense, with nothing to apply around it
};

// In the order of the layers, after those outside them.
std::vector<StoredModule> list_modules(const LoadPlan& plan);

// [rows, cols], in parallel, before any transforms.
std::vector<float> decode_module(const StoredModule& module, ThreadPool& pool);

// Empty if it has none.
std::vector<float> read_bias(const StoredModule& module);

}  // namespace nibble
