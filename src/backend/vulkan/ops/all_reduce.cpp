#include "backend/vulkan/ops/all_reduce.h"

#include "backend/vulkan/costs.h"

namespace nibble::vulkan {
namespace {

// The same on every rank, whatever its device, as they must make the same calls.
constexpr int64_t kStagedFloats = 1 << 20;

}  // namespace

AllReduce::AllReduce(Gpu& gpu, Communicator* comm) : comm_(comm) {
  if (ranks() > 1) staging_ = gpu.allocate(kStagedFloats * kWordBytes, "summing over ranks", Memory::host);
}

void AllReduce::sum(Commands& commands, const Place& values, int64_t count) const {
  for (int64_t first = 0; first < count && ranks() > 1; first += kStagedFloats) {
    const std::span staged(reinterpret_cast<float*>(staging_.host), std::min(kStagedFloats, count - first));
    commands.copy(staging_, values + first * kWordBytes, std::ssize(staged) * kWordBytes);
    commands.call_on_host([comm = comm_, staged] { comm->all_reduce(staged); });
    commands.copy(values + first * kWordBytes, staging_, std::ssize(staged) * kWordBytes);
  }
}

}  // namespace nibble::vulkan
