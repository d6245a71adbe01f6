#include "backend/vulkan/device/commands.h"

#include <utility>

#include "base/error.h"

namespace nibble::vulkan {
namespace {

constexpr VkPipelineStageFlags kCompute = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
constexpr VkPipelineStageFlags kTransfer = VK_PIPELINE_STAGE_TRANSFER_BIT;

// Shaders reach memory by address, so barriers cover all of it.
void add_barrier(VkCommandBuffer commands, VkPipelineStageFlags from, VkPipelineStageFlags to) {
  const auto accesses = [](VkPipelineStageFlags stages) {
    VkAccessFlags all =
        (stages & VK_PIPELINE_STAGE_HOST_BIT) != 0 ? VK_ACCESS_HOST_READ_BIT | VK_ACCESS_HOST_WRITE_BIT : 0;
    if ((stages & kCompute) != 0) all |= VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT;
    if ((stages & kTransfer) != 0) all |= VK_ACCESS_TRANSFER_READ_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;
    return all;
  };
  const VkMemoryBarrier barrier{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr,
                                accesses(from) & (VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT),
                                accesses(to)};
  vkCmdPipelineBarrier(commands, from, to, 0, 1, &barrier, 0, nullptr, 0, nullptr);
}

void add_transfer(VkCommandBuffer commands, const Place& to, const Place& from, int64_t bytes) {
  if (from.buffer == VK_NULL_HANDLE) return vkCmdFillBuffer(commands, to.buffer, to.offset, bytes, 0);
  const VkBufferCopy range{static_cast<VkDeviceSize>(from.offset), static_cast<VkDeviceSize>(to.offset),
                           static_cast<VkDeviceSize>(bytes)};
  vkCmdCopyBuffer(commands, from.buffer, to.buffer, 1, &range);
}

}  // namespace

// After an Error, shaders may still be compiling, and the process must not end under them.
Commands::~Commands() {
  for (const Part& part : parts_) {
    if (part.encoded != VK_NULL_HANDLE) gpu_.retire(part.encoded);
    for (const Command& command : part.commands) {
      if (const auto* dispatch = std::get_if<Dispatch>(&command.work)) dispatch->pipeline->wait();
    }
  }
}

void Commands::dispatch_bytes(const Kernel& kernel, Grid grid, std::span<const std::byte> args, Order order) {
  if (grid.x * grid.y * grid.z == 0) return;
  if (std::max({grid.x, grid.y, grid.z}) > kMaxWorkgroups) {
    fail("the shader '{}' would need {} by {} by {} workgroups, and Vulkan promises {}. Lower --max-num-batched-tokens",
         kernel.shader->name, grid.x, grid.y, grid.z, kMaxWorkgroups);
  }
  Dispatch dispatch{.pipeline = &gpu_.device().pipeline(kernel), .grid = grid, .args_bytes = args.size()};
  std::ranges::copy(args, dispatch.args.begin());
  parts_.back().commands.push_back({dispatch, order});
}

void Commands::copy(const Place& to, const Place& from, int64_t bytes, Order order) {
  if (bytes != 0) parts_.back().commands.push_back({Transfer{to, from, bytes}, order});
}

void Commands::clear(const Place& place, int64_t bytes) { copy(place, {}, bytes); }

void Commands::call_on_host(std::function<void()> call) {
  parts_.back().then = std::move(call);
  parts_.emplace_back();
}

void Commands::spend(int64_t work) {
  if (parts_.back().work != 0 && parts_.back().work + work > kMaxSubmittedWork) parts_.emplace_back();
  parts_.back().work += work;
}

// Each part ends in a barrier for all that may follow, so the next begins without one.
void Commands::encode(Part& part) {
  VkCommandBuffer buffer = part.encoded = gpu_.begin_commands(replayed_);
  VkPipelineStageFlags last_stage = 0;
  const Pipeline* bound = nullptr;
  for (const auto& [work, order] : part.commands) {
    const auto* dispatch = std::get_if<Dispatch>(&work);
    const VkPipelineStageFlags stage = dispatch != nullptr ? kCompute : kTransfer;
    if (last_stage == stage && order == Order::after) add_barrier(buffer, stage, stage);
    if (last_stage != stage && last_stage != 0) add_barrier(buffer, kCompute | kTransfer, kCompute | kTransfer);
    last_stage = stage;
    if (dispatch == nullptr) {
      const auto& [to, from, bytes] = std::get<Transfer>(work);
      add_transfer(buffer, to, from, bytes);
      continue;
    }
    if (std::exchange(bound, dispatch->pipeline) != dispatch->pipeline) {
      vkCmdBindPipeline(buffer, VK_PIPELINE_BIND_POINT_COMPUTE, bound->get());
    }
    vkCmdPushConstants(buffer, gpu_.device().layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0, dispatch->args_bytes,
                       dispatch->args.data());
    vkCmdDispatch(buffer, dispatch->grid.x, dispatch->grid.y, dispatch->grid.z);
  }
  add_barrier(buffer, kCompute | kTransfer, kCompute | kTransfer | VK_PIPELINE_STAGE_HOST_BIT);
  check(vkEndCommandBuffer(buffer), "recording commands");
  part.commands = std::vector<Command>();
}

void Commands::enqueue() {
  for (Part& part : parts_) {
    if (!part.commands.empty()) encode(part);
    if (part.encoded != VK_NULL_HANDLE) gpu_.enqueue(part.encoded);
    if (part.then) {
      gpu_.wait(gpu_.submit());
      part.then();
    } else if (&part != &parts_.back()) {
      gpu_.submit();
    }
  }
}

}  // namespace nibble::vulkan
