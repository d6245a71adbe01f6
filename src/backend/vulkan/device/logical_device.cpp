#include "backend/vulkan/device/logical_device.h"

#include <vector>

#include "base/error.h"

namespace nibble::vulkan {
namespace {

VkDevice create_device(const DeviceTraits& traits) {
  const VkBool32 has_matrices = traits.matrices ? VK_TRUE : VK_FALSE;
  VkPhysicalDeviceFeatures2 features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2,
                                     .features = {.shaderInt64 = VK_TRUE}};
  VkPhysicalDeviceVulkan11Features features11{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES,
                                              .storageBuffer16BitAccess = has_matrices};
  VkPhysicalDeviceVulkan12Features features12{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                              .shaderFloat16 = has_matrices,
                                              .timelineSemaphore = VK_TRUE,
                                              .bufferDeviceAddress = VK_TRUE,
                                              .vulkanMemoryModel = VK_TRUE,
                                              .vulkanMemoryModelDeviceScope = VK_TRUE};
  VkPhysicalDeviceVulkan13Features features13{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES,
                                              .subgroupSizeControl = VK_TRUE,
                                              .computeFullSubgroups = VK_TRUE,
                                              .shaderIntegerDotProduct = VK_TRUE};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR, .cooperativeMatrix = VK_TRUE};
  chain(features, features11);
  chain(features, features12);
  chain(features, features13);
  std::vector<const char*> extensions;
  if (traits.reports_budget) extensions.push_back(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  if (traits.matrices) {
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
    chain(features, matrices);
  }
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = traits.queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = VK_NULL_HANDLE;
  check(vkCreateDevice(traits.handle, &info, nullptr, &device), "opening it");
  return device;
}

// FP4 and FP8 are decoded as halves, some of them subnormal, and a driver may flush those unless the shader has the
// execution mode DenormPreserve. Not every device allows that, and no specialization constant can leave it out.
std::vector<uint32_t> keeping_subnormals(std::span<const uint32_t> spirv, std::span<const uint32_t> widths) {
  constexpr int kHeaderWords = 5;
  constexpr uint32_t kOpExecutionMode = 16;
  constexpr uint32_t kOpCapability = 17;
  constexpr uint32_t kMode = 4459;
  constexpr uint32_t kCapability = 4464;
  std::vector<uint32_t> words(spirv.begin(), spirv.end());
  if (widths.empty()) return words;
  // An instruction starts with its length and its opcode.
  auto modes = words.begin() + kHeaderWords;
  while ((*modes & 0xFFFF) != kOpExecutionMode) modes += *modes >> 16;
  const uint32_t entry_point = modes[1];
  for (const uint32_t width : widths) {
    modes = words.insert(modes, {4 << 16 | kOpExecutionMode, entry_point, kMode, width});
  }
  words.insert(words.begin() + kHeaderWords, {2 << 16 | kOpCapability, kCapability});
  return words;
}

}  // namespace

LogicalDevice& LogicalDevice::of(const DeviceTraits& traits) {
  static std::mutex mutex;
  // They are never destroyed, as a driver may have shut down before the process's last destructors run.
  static auto& devices = *new std::map<std::pair<VkPhysicalDevice, std::string>, LogicalDevice>;
  const std::lock_guard lock(mutex);
  return devices.try_emplace({traits.handle, traits.describe()}, traits).first->second;
}

LogicalDevice::LogicalDevice(const DeviceTraits& traits) : traits_(traits), handle_(create_device(traits)) {
  vkGetDeviceQueue(handle_, traits.queue_family, 0, &queue_);
  const VkPushConstantRange pushed{VK_SHADER_STAGE_COMPUTE_BIT, 0, kMaxPushBytes};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &pushed};
  check(vkCreatePipelineLayout(handle_, &info, nullptr, &layout_), "opening it");
}

void LogicalDevice::submit(const VkSubmitInfo& info) {
  const std::lock_guard lock(queue_mutex_);
  check(vkQueueSubmit(queue_, 1, &info, VK_NULL_HANDLE), "running shaders");
}

const Pipeline& LogicalDevice::pipeline(const Kernel& kernel) {
  const std::lock_guard lock(pipelines_mutex_);
  Pipeline& pipeline = pipelines_[kernel];
  if (!pipeline.valid()) pipeline = std::async(std::launch::async, &LogicalDevice::compile, this, kernel);
  return pipeline;
}

VkPipeline LogicalDevice::compile(const Kernel& kernel) const {
  const std::string doing = fmt::format("compiling the shader '{}'", kernel.shader->name);
  std::vector<int> values = {kernel.threads, kernel.threads, traits_.subgroup};
  values.insert(values.end(), kernel.constants.begin(), kernel.constants.end());
  const MatrixShape shape = traits_.matrices.value_or(MatrixShape{});
  values.insert(values.end(), {shape.m, shape.n, shape.k, traits_.software() ? 1 : 0});
  std::vector<VkSpecializationMapEntry> entries(values.size());
  for (uint32_t id = 0; id < entries.size(); ++id) entries[id] = {id, id * uint32_t{sizeof(int)}, sizeof(int)};
  const VkSpecializationInfo constants{static_cast<uint32_t>(entries.size()), entries.data(),
                                       values.size() * sizeof(int), values.data()};

  const std::vector<uint32_t> spirv = keeping_subnormals(kernel.shader->spirv, traits_.subnormal_widths);
  const VkShaderModuleCreateInfo code{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                      .codeSize = std::span(spirv).size_bytes(),
                                      .pCode = spirv.data()};
  VkShaderModule module = VK_NULL_HANDLE;
  check(vkCreateShaderModule(handle_, &code, nullptr, &module), doing);
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = static_cast<uint32_t>(traits_.subgroup)};
  const VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                         .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                                   .pNext = traits_.sets_subgroup ? &subgroup : nullptr,
                                                   .flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                                                   .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                                   .module = module,
                                                   .pName = "main",
                                                   .pSpecializationInfo = &constants},
                                         .layout = layout_};
  VkPipeline pipeline = VK_NULL_HANDLE;
  const VkResult result = vkCreateComputePipelines(handle_, VK_NULL_HANDLE, 1, &info, nullptr, &pipeline);
  vkDestroyShaderModule(handle_, module, nullptr);
  check(result, doing);
  return pipeline;
}

}  // namespace nibble::vulkan
