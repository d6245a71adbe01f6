#include "backend/cuda/gpu.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "backend/cuda/kernels/loading.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/os/environment.h"

namespace nibble::cuda {
namespace {

constexpr int kOldestArchitecture = 8;
constexpr int kAmpereSharedBytes = 99 * 1024;
constexpr int64_t kDriverGranule = int64_t{2} << 20;
constexpr int64_t kMinSlabBytes = int64_t{32} << 20;

void require_gpu(int index) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) fail("no NVIDIA driver is installed. Install one, or use --device cpu");
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaErrorInsufficientDriver) {
    fail(
        "the NVIDIA driver supports CUDA {}.{}, but this nibble was built with CUDA {}. Update the driver, build "
        "with an older nvcc, or use --device cpu",
        driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000);
  }
  if (result == cudaErrorNoDevice) fail("no NVIDIA GPU is visible. Check CUDA_VISIBLE_DEVICES, or use --device cpu");
  check(result, "looking for GPUs");
  if (index < 0 || index >= count) fail("there is no GPU {}: those visible are numbered 0 to {}", index, count - 1);
}

GpuLimits limits_of(const cudaDeviceProp& properties) {
  const bool as_ampere = environment("NIBBLE_CUDA_AMPERE") == "1";
  const auto shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin);
  return {.multiprocessors = properties.multiProcessorCount,
          .block_shared_bytes = as_ampere ? std::min(shared_bytes, kAmpereSharedBytes) : shared_bytes,
          .hopper = !as_ampere && code_architecture() == 90,
          .fp8 = code_architecture() >= 89};
}

}  // namespace

DeviceBytes allocate_device(int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t result = cudaMalloc(&memory, bytes);
  if (result == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    size_t free = 0;
    size_t total = 0;
    cudaMemGetInfo(&free, &total);
    fail(
        "the GPU is out of memory: {} more is needed, and {} of its {} is free. Stop other programs that use it, or "
        "lower --gpu-memory-utilization or --max-model-len",
        format_bytes(bytes), format_bytes(static_cast<int64_t>(free)), format_bytes(static_cast<int64_t>(total)));
  }
  check(result, "allocating memory");
  return DeviceBytes(static_cast<std::byte*>(memory));
}

PinnedBytes allocate_pinned(int64_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, std::max<int64_t>(bytes, 1), cudaHostAllocDefault), "allocating pinned host memory");
  return PinnedBytes(static_cast<std::byte*>(memory));
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

int count_gpus() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

Gpu::Gpu(int index) : index_(index) {
  require_gpu(index);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "asking about the GPU");
  name_ = properties.name;
  uuid_ = properties.uuid;
  integrated_ = properties.integrated != 0;
  if (properties.major < kOldestArchitecture) {
    fail("GPU {} ({}) has compute capability {}.{}, and nibble needs {}.0 (Ampere) or later. Use --device cpu", index,
         name_, properties.major, properties.minor, kOldestArchitecture);
  }
  select();
  stream_ = make_stream();
  launcher_ = Launcher(stream_.get(), limits_of(properties));
}

void Gpu::select() const { check(cudaSetDevice(index_), "selecting the GPU"); }

void Gpu::wait() { check(cudaStreamSynchronize(stream()), "running kernels"); }

std::byte* Gpu::allocate(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), kAllocationAlignment);
  auto slab = std::ranges::find_if(slabs_, [&](const Slab& other) { return other.size - other.used >= bytes; });
  if (slab == slabs_.end()) {
    // Requests repeat, so a slab is a whole number of the one that opens it.
    const int64_t size = round_up(round_up(kMinSlabBytes, bytes), kDriverGranule);
    slab = slabs_.insert(slab, {allocate_device(size), size});
  }
  slab->used += bytes;
  return slab->memory.get() + slab->used - bytes;
}

std::byte* Gpu::allocate_zeros(int64_t bytes) {
  std::byte* memory = allocate(bytes);
  check(cudaMemsetAsync(memory, 0, bytes, stream()), "clearing memory");
  return memory;
}

std::byte* Gpu::allocate_in_host(int64_t bytes, ThreadPool& pool, ForEach for_each) {
  constexpr int64_t kHugePage = int64_t{2} << 20;
  bytes = round_up(bytes, kHugePage);
  auto* memory = static_cast<std::byte*>(std::aligned_alloc(kHugePage, bytes));
  if (memory == nullptr) fail("the host has no memory for {} more of experts", format_bytes(bytes));
  host_blocks_.emplace_back(memory, [](void* block) {
    cudaHostUnregister(block);
    std::free(block);
  });
  madvise(memory, bytes, MADV_HUGEPAGE);
  // The driver would fault the pages in on one thread.
  for_each(pool, bytes / kHugePage,
           [&](int64_t page, int /*thread*/) { std::memset(memory + page * kHugePage, 0, kHugePage); });
  check(cudaHostRegister(memory, bytes, cudaHostRegisterMapped), "pinning experts in host memory");
  void* mapped = nullptr;
  check(cudaHostGetDevicePointer(&mapped, memory, 0), "pinning experts in host memory");
  if (mapped != memory) fail("this GPU cannot reach host memory by the host's addresses. Use --cpu-offload-gb 0");
  return memory;
}

std::byte* Gpu::upload_bytes(std::span<const std::byte> bytes) {
  if (bytes.empty()) return nullptr;
  std::byte* memory = allocate(std::ssize(bytes));
  // The call returns only once it has finished with memory that is not pinned.
  check(cudaMemcpyAsync(memory, bytes.data(), bytes.size(), cudaMemcpyHostToDevice, stream()), "uploading");
  return memory;
}

std::byte* ScratchArea::take(int64_t bytes) {
  if (bytes > size_) {
    const int64_t size = std::max(bytes, size_ + size_ / 2);
    data_ = gpu_.allocate(size);
    size_ = size;
  }
  return data_;
}

}  // namespace nibble::cuda
