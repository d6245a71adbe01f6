#pragma once

#include "backend/cuda/kernels/ptx.cuh"
#include "backend/cuda/kernels/tensor_map.h"

// Hopper's asynchronous matrix instructions, which the four warps of a warpgroup issue together.
namespace nibble::cuda {

inline constexpr int kWarpgroupWarps = 4;

// Describes a panel in shared memory. Only a transposed operand spans several, which lie `panel_bytes` apart.
__device__ __forceinline__ uint64_t describe_panel(uint32_t address, int panel_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kGroupStride = uint64_t{kPanelAlignment / 16} << 32;
  return kSwizzle128 | kGroupStride | static_cast<uint32_t>(panel_bytes / 16) << 16 | (address & 0x3FFFF) >> 4;
}

__device__ __forceinline__ void begin_wgmmas() { NIBBLE_HOPPER_ASM("wgmma.fence.sync.aligned;" :: : "memory"); }
__device__ __forceinline__ void commit_wgmmas() { NIBBLE_HOPPER_ASM("wgmma.commit_group.sync.aligned;" :: : "memory"); }

template <int kPending>
__device__ __forceinline__ void await_wgmmas() {
  NIBBLE_HOPPER_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across the wgmma instructions around it.
__device__ __forceinline__ void pin_registers([[maybe_unused]] float& value) {
  NIBBLE_HOPPER_ASM("" : "+f"(value)::"memory");
}
__device__ __forceinline__ void pin_registers([[maybe_unused]] int32_t& value) {
  NIBBLE_HOPPER_ASM("" : "+r"(value)::"memory");
}
__device__ __forceinline__ void pin_registers([[maybe_unused]] uint32_t& value) {
  NIBBLE_HOPPER_ASM("" : "+r"(value)::"memory");
}

template <class T, int kCount>
__device__ __forceinline__ void pin_registers(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) pin_registers(value);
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

// An instruction names each of its sums, so these spell them out for each n.
// clang-format off
#define NIBBLE_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NIBBLE_LIST_32 NIBBLE_LIST_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NIBBLE_LIST_64 NIBBLE_LIST_32 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NIBBLE_LIST_96 NIBBLE_LIST_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NIBBLE_LIST_128 NIBBLE_LIST_64 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NIBBLE_LIST_256 NIBBLE_LIST_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
// clang-format on
#define NIBBLE_SUMS_8(as, i) as(sums[i][0]), as(sums[i][1]), as(sums[i][2]), as(sums[i][3])
#define NIBBLE_SUMS_16(as, i) NIBBLE_SUMS_8(as, i), NIBBLE_SUMS_8(as, i + 1)
#define NIBBLE_SUMS_32(as, i) NIBBLE_SUMS_16(as, i), NIBBLE_SUMS_16(as, i + 2)
#define NIBBLE_SUMS_64(as, i) NIBBLE_SUMS_32(as, i), NIBBLE_SUMS_32(as, i + 4)
#define NIBBLE_SUMS_96(as, i) NIBBLE_SUMS_64(as, i), NIBBLE_SUMS_32(as, i + 8)
#define NIBBLE_SUMS_128(as, i) NIBBLE_SUMS_64(as, i), NIBBLE_SUMS_64(as, i + 8)
#define NIBBLE_SUMS_256(as, i) NIBBLE_SUMS_128(as, i), NIBBLE_SUMS_128(as, i + 16)
#define NIBBLE_WGMMA(n, rest) "wgmma.mma_async.sync.aligned.m64n" #n rest " {" NIBBLE_LIST_##n "}, "
#define NIBBLE_FROM_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)

// Each warp's sums[16, n] += its a[16, k] times the transpose of b[n, k], where a row of k takes 32 bytes. Registers
// are laid out as for mma(). With kTransposed, b lies as [k, n]. Without kAdds, the sums are overwritten.
#define NIBBLE_WGMMAS(n, p0, p1, p2, p3, p4, p5)                                                                   \
  template <bool kTransposed = false>                                                                              \
  __device__ __forceinline__ void wgmma(float(&sums)[n / 8][4], const uint32_t(&a)[4], uint64_t b) {               \
    NIBBLE_HOPPER_ASM(NIBBLE_WGMMA(n, "k16.f32.bf16.bf16") "{" p0 "," p1 "," p2 "," p3 "}, " p4 ", 1, 1, 1, " p5   \
                                                           ";" : NIBBLE_SUMS_##n("+f", 0) : NIBBLE_FROM_REGISTERS, \
                      "n"(int{kTransposed}));                                                                      \
  }                                                                                                                \
  template <bool kAdds>                                                                                            \
  __device__ __forceinline__ void wgmma_shared(float(&sums)[n / 8][4], uint64_t a, uint64_t b) {                   \
    NIBBLE_HOPPER_ASM(NIBBLE_WGMMA(n, "k16.f32.bf16.bf16") p0 ", " p1 ", " p2                                      \
                                                              ", 1, 1, 0, 0;" : NIBBLE_SUMS_##n("+f", 0) : "l"(a), \
                      "l"(b), "n"(int{kAdds}));                                                                    \
  }                                                                                                                \
  template <bool kAdds = true>                                                                                     \
  __device__ __forceinline__ void wgmma_bytes(float(&sums)[n / 8][4], const uint32_t(&a)[4], uint64_t b) {         \
    NIBBLE_HOPPER_ASM(                                                                                             \
        NIBBLE_WGMMA(n, "k32.f32.e4m3.e4m3") "{" p0 "," p1 "," p2 "," p3 "}, " p4 ", " p5                          \
                                             ", 1, 1;" : NIBBLE_SUMS_##n("+f", 0) : NIBBLE_FROM_REGISTERS,         \
        "n"(int{kAdds}));                                                                                          \
  }                                                                                                                \
  template <bool kAdds = true>                                                                                     \
  __device__ __forceinline__ void wgmma_bytes(int32_t(&sums)[n / 8][4], const uint32_t(&a)[4], uint64_t b) {       \
    NIBBLE_HOPPER_ASM(NIBBLE_WGMMA(n, "k32.s32.s8.s8") "{" p0 "," p1 "," p2 "," p3 "}, " p4 ", " p5                \
                                                       ";" : NIBBLE_SUMS_##n("+r", 0) : NIBBLE_FROM_REGISTERS,     \
                      "n"(int{kAdds}));                                                                            \
  }

NIBBLE_WGMMAS(16, "%8", "%9", "%10", "%11", "%12", "%13")
NIBBLE_WGMMAS(32, "%16", "%17", "%18", "%19", "%20", "%21")
NIBBLE_WGMMAS(64, "%32", "%33", "%34", "%35", "%36", "%37")
NIBBLE_WGMMAS(96, "%48", "%49", "%50", "%51", "%52", "%53")
NIBBLE_WGMMAS(128, "%64", "%65", "%66", "%67", "%68", "%69")
NIBBLE_WGMMAS(256, "%128", "%129", "%130", "%131", "%132", "%133")

}  // namespace nibble::cuda
