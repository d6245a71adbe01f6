#version 460
// Sorts the choices by expert, and cuts each expert's into blocks for the GEMM. One workgroup does it all. The order
// within an expert varies, but no row's result depends on it.
#include "common.glsl"

PUSHED(GroupArgs, experts)
ARRAY(ExpertBlocks, ExpertBlock, 4);

const int kMaxExperts = 1025;  // with one that is always chosen

shared int counts[kMaxExperts];
shared int places[kMaxExperts];

void main() {
  int thread = thread_index();
  for (int expert = thread; expert < args.count; expert += kThreads) counts[expert] = 0;
  barrier();
  for (int choice = thread; choice < args.choices; choice += kThreads) {
    int expert = Ints(args.experts).at[choice];
    if (expert != kAbsent) atomicAdd(counts[expert], 1);
  }
  barrier();

  if (gl_SubgroupID == 0) {
    ivec2 used = ivec2(0);  // choices and blocks
    for (int first = 0; first < args.count; first += kSubgroup) {
      int expert = first + thread;
      int count = expert < args.count ? counts[expert] : 0;
      ivec2 own = ivec2(count, divide_up(count, args.block_rows));
      ivec2 start = used + subgroupExclusiveAdd(own);
      used += subgroupAdd(own);
      if (expert < args.count) places[expert] = start.x;
      for (int block = 0; block < own.y; ++block) {
        int done = block * args.block_rows;
        ExpertBlocks(args.blocks).at[start.y + block] =
            ExpertBlock(expert, start.x + done, min(args.block_rows, count - done));
      }
    }
    for (int block = used.y + thread; block < args.max_blocks; block += kSubgroup) {
      ExpertBlocks(args.blocks).at[block] = ExpertBlock(0, 0, 0);
    }
  }
  barrier();
  for (int choice = thread; choice < args.choices; choice += kThreads) {
    int expert = Ints(args.experts).at[choice];
    if (expert != kAbsent) Ints(args.sorted).at[atomicAdd(places[expert], 1)] = choice;
  }
}
