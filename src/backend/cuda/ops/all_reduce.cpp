#include "backend/cuda/ops/all_reduce.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "base/error.h"
#include "base/os/system.h"

namespace nibble::cuda {
namespace {

constexpr const char* kCopying = "copying values to sum over ranks";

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
    find(abort, "ncclCommAbort");
    find(error_string, "ncclGetErrorString");
  }

  void check(int result, const char* doing) const {
    if (result != 0) fail("NCCL failed while {}: {}. NCCL_DEBUG=WARN shows more", doing, error_string(result));
  }
};

class NcclAllReduce final : public AllReduce {
 public:
  NcclAllReduce(Gpu& gpu, Communicator& comm) : AllReduce(comm), gpu_(gpu), packed_(gpu, 0) {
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

  void sum(const Rows& values, int rows, int width) override {
    const size_t count = size_t{1} * rows * width;
    if (rows == 1 || width == values.stride) return reduce(values.data, count);
    const size_t row_bytes = width * sizeof(float);
    const size_t pitch = values.stride * sizeof(float);
    std::byte* packed = packed_.take(static_cast<int64_t>(rows * row_bytes));
    check(cudaMemcpy2DAsync(packed, row_bytes, values.data, pitch, row_bytes, rows, cudaMemcpyDefault, gpu_.stream()),
          kCopying);
    reduce(packed, count);
    check(cudaMemcpy2DAsync(values.data, pitch, packed, row_bytes, row_bytes, rows, cudaMemcpyDefault, gpu_.stream()),
          kCopying);
  }

 private:
  void reduce(std::byte* values, size_t count) {
    nccl_.check(nccl_.all_reduce(values, values, count, Nccl::kFloat32, Nccl::kSum, communicator_, gpu_.stream()),
                "summing over ranks");
  }

  Gpu& gpu_;
  Nccl nccl_;
  Nccl::Handle communicator_ = nullptr;
  ScratchArea packed_;
};

class HostAllReduce final : public AllReduce {
 public:
  HostAllReduce(Gpu& gpu, Communicator& comm) : AllReduce(comm), gpu_(gpu), comm_(comm) {}

  bool can_be_recorded() const override { return false; }

  void sum(const Rows& values, int rows, int width) override {
    host_.resize(size_t{1} * rows * width);
    const size_t row_bytes = width * sizeof(float);
    const size_t pitch = values.stride * sizeof(float);
    check(cudaMemcpy2DAsync(host_.data(), row_bytes, values.data, pitch, row_bytes, rows, cudaMemcpyDefault,
                            gpu_.stream()),
          kCopying);
    gpu_.wait();
    comm_.all_reduce(host_);
    check(cudaMemcpy2DAsync(values.data, pitch, host_.data(), row_bytes, row_bytes, rows, cudaMemcpyDefault,
                            gpu_.stream()),
          kCopying);
    gpu_.wait();
  }

 private:
  Gpu& gpu_;
  Communicator& comm_;
  std::vector<float> host_;
};

}  // namespace

std::unique_ptr<AllReduce> connect_ranks(Gpu& gpu, Communicator& comm) {
  const std::vector<Bytes> gpus = comm.all_gather(gpu.uuid());
  const bool shared = std::ranges::any_of(gpus, [&](const Bytes& one) { return std::ranges::count(gpus, one) > 1; });
  if (shared && environment("NIBBLE_ALWAYS_NCCL") != "1") return std::make_unique<HostAllReduce>(gpu, comm);
  return std::make_unique<NcclAllReduce>(gpu, comm);
}

}  // namespace nibble::cuda
