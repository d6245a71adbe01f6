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

}  // namespace

Commands::~Commands() {
  if (open_) vkEndCommandBuffer(parts_.back().commands);
  for (const Part& part : parts_) gpu_.retire(part.commands);
}

// Each part ends in a barrier for all that may follow, so the next begins without one.
VkCommandBuffer Commands::prepare(VkPipelineStageFlags stage, Order order) {
  if (!open_) {
    parts_.push_back({gpu_.begin_commands(replayed_)});
    open_ = true;
  } else if (stage != last_stage_) {
    add_barrier(parts_.back().commands, kCompute | kTransfer, kCompute | kTransfer);
  } else if (order == Order::after) {
    add_barrier(parts_.back().commands, stage, stage);
  }
  last_stage_ = stage;
  return parts_.back().commands;
}

void Commands::end_part() {
  if (!std::exchange(open_, false)) return;
  add_barrier(parts_.back().commands, kCompute | kTransfer, kCompute | kTransfer | VK_PIPELINE_STAGE_HOST_BIT);
  check(vkEndCommandBuffer(parts_.back().commands), "recording commands");
  bound_ = VK_NULL_HANDLE;
  work_ = 0;
}

void Commands::dispatch_bytes(const Kernel& kernel, Grid grid, std::span<const std::byte> args, Order order) {
  if (grid.x * grid.y * grid.z == 0) return;
  if (std::max({grid.x, grid.y, grid.z}) > kMaxWorkgroups) {
    fail("the shader '{}' would need {} by {} by {} workgroups, and Vulkan promises {}. Lower --max-num-batched-tokens",
         kernel.shader->name, grid.x, grid.y, grid.z, kMaxWorkgroups);
  }
  VkPipeline pipeline = gpu_.device().pipeline(kernel);
  VkCommandBuffer commands = prepare(kCompute, order);
  if (std::exchange(bound_, pipeline) != pipeline) {
    vkCmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
  }
  vkCmdPushConstants(commands, gpu_.device().layout(), VK_SHADER_STAGE_COMPUTE_BIT, 0, args.size(), args.data());
  vkCmdDispatch(commands, grid.x, grid.y, grid.z);
}

void Commands::copy(const Place& to, const Place& from, int64_t bytes, Order order) {
  if (bytes == 0) return;
  const VkBufferCopy range{static_cast<VkDeviceSize>(from.offset), static_cast<VkDeviceSize>(to.offset),
                           static_cast<VkDeviceSize>(bytes)};
  vkCmdCopyBuffer(prepare(kTransfer, order), from.buffer, to.buffer, 1, &range);
}

void Commands::clear(const Place& place, int64_t bytes) {
  if (bytes != 0) vkCmdFillBuffer(prepare(kTransfer, Order::after), place.buffer, place.offset, bytes, 0);
}

void Commands::call_on_host(std::function<void()> call) {
  if (!open_) prepare(kTransfer, Order::after);
  parts_.back().then = std::move(call);
  end_part();
}

void Commands::spend(int64_t work) {
  if (work_ != 0 && work_ + work > kMaxSubmittedWork) end_part();
  work_ += work;
}

void Commands::enqueue() {
  end_part();
  for (const Part& part : parts_) {
    gpu_.enqueue(part.commands);
    if (part.then) {
      gpu_.wait(gpu_.submit());
      part.then();
    } else if (&part != &parts_.back()) {
      gpu_.submit();
    }
  }
}

}  // namespace nibble::vulkan
