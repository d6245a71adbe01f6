// What LoRA's two shaders share. A workgroup's y is its row, and its z the matrix.
#include "common.glsl"

PUSHED(LoraArgs, factors)

layout(constant_id = 3) const int kBf16 = 0;

ARRAY(FactorsViews, FactorsView, 8);

FactorsView factors;
Address slot;

// False if nothing adapts this row's matrix.
bool find_factors() {
  int expert = word_or(args.experts, workgroup().y, 0);
  int number = Ints(args.slot_of_row).at[workgroup().y / args.choices];
  factors = FactorsViews(args.factors).at[max(expert, 0) * args.count + workgroup().z];
  slot = Addresses(args.slots).at[max(number, 0)];
  return expert != kAbsent && number != kAbsent && factors.rank != 0;
}

// Four neighbours in a row of a factor.
vec4 factor_at(Address offset, int four) {
  return kBf16 != 0 ? from_bf16(Word2s(slot + offset).at[four]) : Float4s(slot + offset).at[four];
}

int low_at(int k) { return (workgroup().y * args.count + workgroup().z) * args.max_rank + k; }
