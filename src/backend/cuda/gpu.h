#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <type_traits>
#include <vector>

#include "backend/cuda/kernels/launcher.h"
#include "backend/cuda/module.h"

// One GPU, and handles that give back what they hold of it.
namespace nibble::cuda {

template <auto kRelease>
struct Releaser {
  void operator()(auto* handle) const { kRelease(handle); }
};

template <class Handle, auto kRelease>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<kRelease>>;

using DeviceBytes = Owned<std::byte*, cudaFree>;
using PinnedBytes = Owned<std::byte*, cudaFreeHost>;  // the GPU can reach it at the same address
using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;

DeviceBytes allocate_device(int64_t bytes);
PinnedBytes allocate_pinned(int64_t bytes);
Stream make_stream();
Event make_event(unsigned flags = cudaEventDisableTiming);

// 0 if there is no driver.
int count_gpus();

class Gpu {
 public:
  // Throws an Error that says why the GPU cannot be used.
  explicit Gpu(int index);

  // Makes it the calling thread's device.
  void select() const;
  void wait();

  int index() const { return index_; }
  bool integrated() const { return integrated_; }
  const std::string& name() const { return name_; }
  std::span<const std::byte> uuid() const { return std::as_bytes(std::span(uuid_.bytes)); }
  const GpuLimits& limits() const { return launcher_.limits(); }
  cudaStream_t stream() { return launcher_.stream(); }
  Launcher& launcher() { return launcher_; }

  // The memory lasts as long as this object. It is cut from slabs, as the driver rounds each request up to 2 MiB.
  std::byte* allocate(int64_t bytes);
  std::byte* allocate_zeros(int64_t bytes);
  // Pinned, in huge pages, which the CPU reads faster.
  std::byte* allocate_in_host(int64_t bytes, ThreadPool& pool, ForEach for_each);

  // Null if there are no values.
  template <class T>
  T* upload(std::span<const T> values) {
    return reinterpret_cast<T*>(upload_bytes(std::as_bytes(values)));
  }

 private:
  struct Slab {
    DeviceBytes memory;
    int64_t size = 0;
    int64_t used = 0;
  };

  std::byte* upload_bytes(std::span<const std::byte> bytes);

  int index_;
  std::string name_;
  cudaUUID_t uuid_{};
  bool integrated_ = false;
  Stream stream_;
  Launcher launcher_{nullptr, {}};
  std::vector<Slab> slabs_;
  std::vector<std::shared_ptr<void>> host_blocks_;
};

// Scratch memory, sized ahead for the usual paths. If a rare one needs more it moves, and the old memory stays valid
// for the recorded graphs that use it.
class ScratchArea {
 public:
  ScratchArea(Gpu& gpu, int64_t bytes) : gpu_(gpu), data_(gpu.allocate(bytes)), size_(bytes) {}

  std::byte* take(int64_t bytes);

 private:
  Gpu& gpu_;
  std::byte* data_;
  int64_t size_;
};

}  // namespace nibble::cuda
