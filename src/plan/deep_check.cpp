#include "plan/deep_check.h"

#include "quant/repacker.h"

namespace nibble {

void check_values(const ModelSpec& spec, const Binding& binding, ThreadPool& pool, Findings& findings) {
  std::vector<const QuantMatrix*> matrices;
  for (MatrixId id = 0; id < std::ssize(binding.matrices); ++id) {
    for (const QuantMatrix& matrix : binding.matrices[id]) {
      if (matrix.codes && !(id == spec.decoder.head && binding.head_is_embedding)) matrices.push_back(&matrix);
    }
  }
  // Gathered first, so that the report does not depend on the threads' order.
  std::vector<std::string> faults(matrices.size());
  pool.for_each(std::ssize(matrices), [&](int64_t index, int /*thread*/) {
    try {
      verify_values(*matrices[index]);
    } catch (const Error& error) {
      faults[index] = error.what();
    }
  });
  for (const std::string& fault : faults) {
    if (!fault.empty()) findings.problems.add(fault);
  }
  for (size_t id = 0; id < binding.vectors.size(); ++id) {
    if (binding.vectors[id]) findings.attempt([&] { read_finite(binding.vectors[id], {0, spec.vectors[id].size}); });
  }
  for (const KvScaleTensors& layer : binding.kv_scales) {
    for (const Tensor* scales : {layer.key, layer.value}) findings.attempt([&] { read_kv_scale(scales); });
  }
}

}  // namespace nibble
