#pragma once

#include "backend/cuda/kernels/ptx.cuh"

#define NIBBLE_SUMS(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])

// Hopper's asynchronous matrix instructions, which the four warps of a warpgroup issue together.
namespace nibble::cuda {

// Describes rows of 128 bytes in shared memory, swizzled in groups of 8 that start on a multiple of 1024.
__device__ __forceinline__ uint64_t describe_swizzled(uint32_t address) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kGroupStride = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kGroupStride | 1 << 16 | (address & 0x3FFFF) >> 4;
}

__device__ __forceinline__ void begin_wgmmas() { NIBBLE_HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
__device__ __forceinline__ void commit_wgmmas() { NIBBLE_HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }

template <int kPending>
__device__ __forceinline__ void await_wgmmas() {
  NIBBLE_HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across the wgmma instructions around it.
template <int kGroups>
__device__ __forceinline__ void pin_registers(float (&sums)[kGroups][4]) {
#pragma unroll
  for (int group = 0; group < kGroups; ++group) NIBBLE_HOPPER_ASM("" : NIBBLE_SUMS(group)::"memory");
}

__device__ __forceinline__ void pin_registers(uint32_t (&a)[4]) {
  NIBBLE_HOPPER_ASM("" : "+r"(a[0]), "+r"(a[1]), "+r"(a[2]), "+r"(a[3])::"memory");
}

// Warpgroups of a block trade registers.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  NIBBLE_HOPPER_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  NIBBLE_HOPPER_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Each warp's sums[16, n] += its a[16, 16] times the transpose of b[n, 16]. Registers are laid out as for mma().
__device__ __forceinline__ void wgmma(float (&sums)[2][4], const uint32_t (&a)[4], uint64_t b) {
  NIBBLE_HOPPER_ASM(
      "wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, 1, 1, 1, 0;" : NIBBLE_SUMS(0),
      NIBBLE_SUMS(1) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

__device__ __forceinline__ void wgmma(float (&sums)[4][4], const uint32_t (&a)[4], uint64_t b) {
  NIBBLE_HOPPER_ASM(
      "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, 1, 1, "
      "1, 0;" : NIBBLE_SUMS(0),
      NIBBLE_SUMS(1), NIBBLE_SUMS(2), NIBBLE_SUMS(3) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

__device__ __forceinline__ void wgmma(float (&sums)[8][4], const uint32_t (&a)[4], uint64_t b) {
  NIBBLE_HOPPER_ASM(
      "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, "
      "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;" : NIBBLE_SUMS(0),
      NIBBLE_SUMS(1), NIBBLE_SUMS(2), NIBBLE_SUMS(3), NIBBLE_SUMS(4), NIBBLE_SUMS(5), NIBBLE_SUMS(6),
      NIBBLE_SUMS(7) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

__device__ __forceinline__ void wgmma(float (&sums)[16][4], const uint32_t (&a)[4], uint64_t b) {
  NIBBLE_HOPPER_ASM(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, "
      "%22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, "
      "%43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, "
      "%63}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;" : NIBBLE_SUMS(0),
      NIBBLE_SUMS(1), NIBBLE_SUMS(2), NIBBLE_SUMS(3), NIBBLE_SUMS(4), NIBBLE_SUMS(5), NIBBLE_SUMS(6), NIBBLE_SUMS(7),
      NIBBLE_SUMS(8), NIBBLE_SUMS(9), NIBBLE_SUMS(10), NIBBLE_SUMS(11), NIBBLE_SUMS(12), NIBBLE_SUMS(13),
      NIBBLE_SUMS(14), NIBBLE_SUMS(15) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

}  // namespace nibble::cuda

#undef NIBBLE_SUMS
