#pragma once

#include <cstdint>

#include "plan/program/program.h"
#include "plan/program/work_shape.h"

namespace nibble {

// What things take on a device at one precision. Plain arithmetic: it needs neither the device nor its driver.
class DeviceCosts {
 public:
  virtual ~DeviceCosts() = default;

  // Encoding::cols must be a multiple of this.
  virtual int column_multiple() const = 0;
  // What a matrix that cannot stay packed is decoded to.
  virtual CodeKind decoded_codes() const = 0;
  virtual int64_t matrix_bytes(const Encoding& encoding) const = 0;
  // For kPageTokens positions of one layer.
  virtual int64_t page_bytes(const KvCache& cache) const = 0;
  virtual int64_t buffer_bytes(const BufferShape& shape, int tokens) const = 0;
  // All else that an Executable allocates, logits included.
  virtual int64_t scratch_bytes(const WorkShape& work, const StepLimits& limits) const = 0;
};

}  // namespace nibble
