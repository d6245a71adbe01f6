#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/findings.h"
#include "checkpoint/tensor_store.h"
#include "models/model_spec.h"
#include "quant/quant_matrix.h"

namespace nibble {

class Format;

struct SetAside {
  std::string reason;
  std::string example;
  int64_t tensors = 0;
  int64_t bytes = 0;
};

// One layer's; either may be null.
struct KvScaleTensors {
  const Tensor* key = nullptr;
  const Tensor* value = nullptr;
};

// The one scale that serves all of a tensor's heads; 1 if there is no tensor.
float read_kv_scale(const Tensor* scales);

// Where one of a spec's matrices was found.
struct MatrixOrigin {
  std::vector<Place> places;    // with their whole names
  std::vector<uint16_t> taken;  // by expert

  std::string module(size_t place, int expert) const;
};

enum class TensorUse : uint8_t {
  matrix,
  vector,
  unneeded,  // by the model, such as a tower's
  format,    // set aside, and of no use in another: a scale for activations or the KV cache
};

// The tensors behind a spec's weights. They point into a TensorStore.
struct Binding {
  std::vector<std::vector<QuantMatrix>> matrices;  // by MatrixId, then by expert
  std::vector<Plane> vectors;                      // by VectorId
  std::vector<KvScaleTensors> kv_scales;           // by layer
  std::vector<MatrixOrigin> origins;               // by MatrixId
  std::vector<TensorUse> uses;                     // in the store's order
  std::vector<bool> taken;                         // likewise: whether the spec has any use for it
  bool head_is_embedding = false;                  // the two are one matrix in memory
  int64_t stored_bytes = 0;                        // of the tensors that are used
  int64_t parameters = 0;
  std::vector<SetAside> set_aside;
};

// Every weight that the spec needs must be stored, and every stored tensor must be used or set aside with a reason.
// Anything else is a problem, and leaves a matrix without codes.
Binding bind_weights(const ModelSpec& spec, const TensorStore& store, Format& format, bool fp8_cache,
                     Findings& findings);

// For random weights where there is only a config: every matrix is BF16, and has no data.
Binding imagine_weights(const ModelSpec& spec);

}  // namespace nibble
