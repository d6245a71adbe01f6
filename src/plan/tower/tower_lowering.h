#pragma once

#include "plan/lowering.h"

namespace nibble {

// Its model's pass has a row for each patch, with those of each token one after another, and last any class row. Its
// merge pass has a row for each token.
struct TowerProgram {
  Program program;
  BufferRef pixels = kAbsent;
  BufferRef positions = kAbsent;  // what each patch starts with, before its pixels are added
  BufferRef embeddings = kAbsent;
};

TowerProgram lower_tower(const LoadPlan& tower, const DeviceCosts& costs);

}  // namespace nibble
