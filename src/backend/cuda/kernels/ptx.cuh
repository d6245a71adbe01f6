#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>

#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define NIBBLE_HOPPER 1
#define NIBBLE_HOPPER_ASM(...) asm volatile(__VA_ARGS__)
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ == 900
#error "Hopper needs its own instructions: put 90a, not 90 or native, in NIBBLE_CUDA_ARCHITECTURES"
#else
#define NIBBLE_HOPPER 0
#define NIBBLE_HOPPER_ASM(...) __trap()
#endif

// Single instructions that CUDA C++ has no name for.
namespace nibble::cuda {

// Code for any other GPU leaves out the Hopper instructions, and the host does not ask it for them.
inline constexpr bool kHopperCode = NIBBLE_HOPPER;

__device__ __forceinline__ std::byte* dynamic_shared() {
  extern __shared__ __align__(128) std::byte dynamic_shared_memory[];
  return dynamic_shared_memory;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Overlapping kernels.

__device__ __forceinline__ void allow_next_kernel() {
#if NIBBLE_HOPPER
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void await_earlier_kernels() {
#if NIBBLE_HOPPER
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Copies from global to shared memory, in the background.

__device__ __forceinline__ void copy_chunk(uint32_t to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Without the branch that the assembler would put round a conditional copy.
__device__ __forceinline__ void copy_chunk_if(bool present, uint32_t to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(to),
               "l"(from), "r"(uint32_t{present})
               : "memory");
}

// Reads `bytes` of the chunk, and fills the rest with zeros.
__device__ __forceinline__ void copy_chunk(uint32_t to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most this many of the thread's newest commits are unfinished.
template <int kPending>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Starts a line on its way to the multiprocessor's own cache.
__device__ __forceinline__ void warm_line(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address) : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map([[maybe_unused]] const void* map) {
#if NIBBLE_HOPPER
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
#endif
}

// Named barriers, for some of a block's warps. Number 0 is that of __syncthreads().

__device__ __forceinline__ void meet_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Barriers in shared memory, each 8 bytes. One completes a phase when it has had all its arrivals.

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// A branch among wgmma instructions would make the assembler serialize them.
__device__ __forceinline__ void arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 state; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(
          barrier),
      "r"(uint32_t{condition})
      : "memory");
}

__device__ __forceinline__ void arrive_after_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// A new barrier counts as having just completed a phase of parity 1.
__device__ __forceinline__ void await_phase(uint32_t barrier, int parity) {
  uint32_t done = 0;
  do {
    asm volatile(
#if NIBBLE_HOPPER
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; @!p nanosleep.u32 20; selp.u32 %0, 1, 0, p; "
        "}"
#endif
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  } while (done == 0);
}

__device__ __forceinline__ bool phase_is_over(uint32_t barrier, int parity) {
  uint32_t over = 0;
  asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
               : "=r"(over)
               : "r"(barrier), "r"(parity)
               : "memory");
  return over != 0;
}

// Hopper's copy engine. A barrier's phase also waits for as many bytes as it has been told to expect.

__device__ __forceinline__ void expect_bytes([[maybe_unused]] uint32_t barrier, [[maybe_unused]] int bytes) {
  NIBBLE_HOPPER_ASM("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ __forceinline__ void arrive_expecting([[maybe_unused]] uint32_t barrier, [[maybe_unused]] int bytes) {
  NIBBLE_HOPPER_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// What is read only once should be the first to leave the cache, where it would push out code and activations.
__device__ __forceinline__ uint64_t cache_policy(bool read_once) {
  uint64_t first = 0;
  uint64_t normal = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return read_once ? first : normal;
}

__device__ __forceinline__ void copy_bulk([[maybe_unused]] uint32_t to, [[maybe_unused]] const void* from,
                                          [[maybe_unused]] int bytes, [[maybe_unused]] uint32_t barrier,
                                          [[maybe_unused]] uint64_t policy) {
  NIBBLE_HOPPER_ASM(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy) : "memory");
}

// True in one lane of the warp, in a way that lets the compiler keep that lane's operands in uniform registers.
__device__ __forceinline__ bool is_elected_lane() {
  uint32_t elected = 0;
  NIBBLE_HOPPER_ASM("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Copies the panel of a TensorMap that starts there.
__device__ __forceinline__ void copy_box([[maybe_unused]] uint32_t to, [[maybe_unused]] const void* map,
                                         [[maybe_unused]] int col, [[maybe_unused]] int row, [[maybe_unused]] int page,
                                         [[maybe_unused]] uint32_t barrier) {
  NIBBLE_HOPPER_ASM(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(to),
      "l"(map), "r"(col), "r"(row), "r"(page), "r"(barrier) : "memory");
}

__device__ __forceinline__ void prefetch_bulk([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
  NIBBLE_HOPPER_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

// Lets the copy engine and wgmma see what ordinary instructions have written to shared memory.
__device__ __forceinline__ void fence_shared_for_engines([[maybe_unused]] bool needed) {
  NIBBLE_HOPPER_ASM(
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p fence.proxy.async.shared::cta; }" ::"r"(uint32_t{needed}) : "memory");
}

// atomicInc that also publishes the writes before it, and shows those that other such calls have published.
__device__ __forceinline__ int count_in_order(const uint32_t* counter, int highest) {
  int before = 0;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(highest) : "memory");
  return before;
}

// atomicAdd would wait for the old value, unless it could tell that the address is global.
__device__ __forceinline__ void add_to(const float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

// What is worked out from this stays inside a loop, and so holds no register through the rest of it.
__device__ __forceinline__ int fresh_thread_index() {
  int index = 0;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// A flag that publishes the writes before it.

__device__ __forceinline__ void raise_flag(const uint32_t* flag) {
  asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory");
}

__device__ __forceinline__ bool is_raised(const uint32_t* flag) {
  uint32_t value = 0;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value != 0;
}

// Writes to global memory, which the compiler would put behind a branch together with the work that leads to them.

__device__ __forceinline__ void store_if(bool condition, const uint32_t* to, uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(uint32_t{condition}), "l"(to),
               "r"(value));
}

__device__ __forceinline__ void store_if(bool condition, const float2* to, float2 pair) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(uint32_t{condition}),
               "l"(to), "f"(pair.x), "f"(pair.y));
}

__device__ __forceinline__ void add_pair_if(bool condition, const float2* to, float2 pair) {
  asm volatile(
#if NIBBLE_HOPPER
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.v2.f32 [%1], {%2, %3}; }"
#else
      "{ .reg .pred p; setp.ne.u32 p, %0, 0; @p red.global.add.f32 [%1], %2; @p red.global.add.f32 [%1 + 4], %3; }"
#endif
      ::"r"(uint32_t{condition}),
      "l"(to), "f"(pair.x), "f"(pair.y));
}

// Tensor cores.

// Loads four 8 x 8 matrices of 16-bit values. Lane 8m + r gives the address of row r of matrix m.
__device__ __forceinline__ void load_matrices(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_matrices(uint32_t (&to)[2], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(row)
               : "memory");
}

__device__ __forceinline__ void load_matrices_transposed(uint32_t (&to)[4], uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// sums[16, 8] += a[16, 16] b[16, 8], in bf16. Lane 4g + t holds columns 2t and 2t + 1 of rows g and g + 8 of the sums.
__device__ __forceinline__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Likewise over 32 columns of int8, or from Ada on of FP8.
__device__ __forceinline__ void mma_bytes(int32_t (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_bytes([[maybe_unused]] float (&sums)[4], [[maybe_unused]] const uint32_t (&a)[4],
                                          [[maybe_unused]] uint32_t b0, [[maybe_unused]] uint32_t b1) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
  __trap();
#endif
}

// Arithmetic. A uint32_t holds two bf16 values.

__device__ __forceinline__ uint32_t pack_bf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t multiply_add_bf16(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

__device__ __forceinline__ uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  uint32_t product;
#if NIBBLE_HOPPER
  asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
#else
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(a), "r"(b), "r"(0x80008000));
#endif
  return product;
}

// (bits & mask) ^ flips. Left to itself, the compiler spends an instruction on each constant.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(bits), "r"(mask), "r"(flips));
  return result;
}

// Two of the bytes, each widened to 16 bits with its sign.
__device__ __forceinline__ uint32_t extend_signs(uint32_t bytes, bool upper) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "r"(upper ? 0xB3A2 : 0x9180));
  return pair;
}

__device__ __forceinline__ float fast_exp2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ __forceinline__ float from_f16(uint32_t bits) {
  return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
}

// Rounds to the nearest, and saturates.
__device__ __forceinline__ uint8_t to_e4m3(float value) {
  return __nv_cvt_float_to_fp8(value, __NV_SATFINITE, __NV_E4M3);
}

__device__ __forceinline__ uint16_t to_e4m3(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

}  // namespace nibble::cuda
