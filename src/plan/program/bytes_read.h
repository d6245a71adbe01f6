#pragma once

#include "plan/program/device_costs.h"

namespace nibble {

// What a decode step of `batch` sequences must read at this depth: the weights, each expert by its chance of being
// chosen, `head_share` of the head, and the visible keys and values. A recurrent state counts twice, as it is also
// written.
double bytes_read(const Program& program, const DeviceCosts& costs, int batch, int depth, double head_share);

}  // namespace nibble
