#include "backend/cuda/ops/all_reduce.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/os/environment.h"

namespace nibble::cuda {
namespace {

// The little of NCCL's interface that is needed, which has not changed since its version 2.
struct Nccl {
  struct Id {
    std::array<std::byte, 128> bytes;
  };
  using Handle = void*;
  static constexpr int kFloat32 = 7;
  static constexpr int kSum = 0;

  int (*get_unique_id)(Id*) = nullptr;
  int (*init_rank)(Handle*, int ranks, Id id, int rank) = nullptr;
  int (*all_reduce)(const void* from, void* to, size_t count, int type, int op, Handle, cudaStream_t) = nullptr;
  int (*get_async_error)(Handle, int* result) = nullptr;
  int (*abort)(Handle) = nullptr;
  const char* (*error_string)(int) = nullptr;

  Nccl() {
    void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr) {
      fail("several GPUs need NCCL: {}. Install libnccl2, or add its folder to LD_LIBRARY_PATH", printable(dlerror()));
    }
    const auto find = [&]<class Function>(Function*& function, const char* name) {
      function = reinterpret_cast<Function*>(dlsym(library, name));
      if (function == nullptr) fail("libnccl.so.2 has no {}. Install NCCL 2.9 or later", name);
    };
    find(get_unique_id, "ncclGetUniqueId");
    find(init_rank, "ncclCommInitRank");
    find(all_reduce, "ncclAllReduce");
    find(get_async_error, "ncclCommGetAsyncError");
    find(abort, "ncclCommAbort");
    find(error_string, "ncclGetErrorString");
  }

  void check(int result, const char* doing) const {
    if (result != 0) fail("NCCL failed while {}: {}. NCCL_DEBUG=WARN shows more", doing, error_string(result));
  }
};

class NcclAllReduce final : public AllReduce {
 public:
  NcclAllReduce(Gpu& gpu, Communicator& comm) : AllReduce(comm), gpu_(gpu) {
    Nccl::Id id{};
    if (comm.rank() == 0) nccl_.check(nccl_.get_unique_id(&id), "starting");
    std::ranges::copy(comm.all_gather(id.bytes)[0], id.bytes.begin());
    nccl_.check(nccl_.init_rank(&communicator_, comm.size(), id, comm.rank()), "connecting the ranks");
  }

  // Unlike destroying it, this does not wait for ranks that may have failed.
  ~NcclAllReduce() override { nccl_.abort(communicator_); }
  NcclAllReduce(const NcclAllReduce&) = delete;
  NcclAllReduce& operator=(const NcclAllReduce&) = delete;

  bool can_be_recorded() const override { return true; }

  void sum(void* values, int64_t count) override {
    nccl_.check(nccl_.all_reduce(values, values, count, Nccl::kFloat32, Nccl::kSum, communicator_, gpu_.stream()),
                "summing over ranks");
  }

  void check_health() const override {
    int result = 0;
    nccl_.check(nccl_.get_async_error(communicator_, &result), "reporting its state");
    nccl_.check(result, "summing over ranks");
  }

 private:
  Gpu& gpu_;
  Nccl nccl_;
  Nccl::Handle communicator_ = nullptr;
};

class HostAllReduce final : public AllReduce {
 public:
  HostAllReduce(Gpu& gpu, Communicator& comm) : AllReduce(comm), gpu_(gpu) {}

  bool can_be_recorded() const override { return false; }

  void sum(void* values, int64_t count) override {
    host_.resize(count);
    copy(host_.data(), values);
    comm().all_reduce(host_);
    copy(values, host_.data());
  }

 private:
  void copy(void* to, const void* from) const {
    check(cudaMemcpyAsync(to, from, host_.size() * sizeof(float), cudaMemcpyDefault, gpu_.stream()),
          "copying values to sum over ranks");
    gpu_.wait();
  }

  Gpu& gpu_;
  std::vector<float> host_;
};

}  // namespace

std::unique_ptr<AllReduce> connect_ranks(Gpu& gpu, Communicator& comm) {
  const std::vector<Bytes> gpus = comm.all_gather(gpu.uuid());
  const bool shared = std::ranges::any_of(gpus, [&](const Bytes& one) { return std::ranges::count(gpus, one) > 1; });
  if (shared && environment("NIBBLE_ALWAYS_NCCL") != "1") return std::make_unique<HostAllReduce>(gpu, comm);
  return std::make_unique<NcclAllReduce>(gpu, comm);
}

void await(const Event& event, AllReduce* all_reduce) {
  while (all_reduce != nullptr && cudaEventQuery(event.get()) == cudaErrorNotReady) all_reduce->check_health();
  check(cudaEventSynchronize(event.get()), "running kernels");
}

}  // namespace nibble::cuda
