#include "backend/vulkan/device/device_traits.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <set>
#include <tuple>

#include "backend/vulkan/costs.h"
#include "base/error.h"
#include "base/os/environment.h"
#include "base/strings.h"

namespace nibble::vulkan {
namespace {

constexpr uint32_t kIntel = 0x8086;
constexpr int kMinSubgroup = 4;
constexpr int kMaxSubgroup = 64;
constexpr int kMinThreads = 128;
constexpr int kMinSharedBytes = 32 << 10;
// Shaders index an allocation with 32 bits, which some drivers take as a signed count of bytes.
constexpr int64_t kMaxAllocation = (int64_t{2} << 30) - (1 << 20);
constexpr int kUsualUnits = 32;

// What NIBBLE_VULKAN asks for. It can only weaken a device.
struct Restrictions {
  int64_t matrices = 16 * 16 * 16;  // the most that m * n * k may be
  int64_t dots = 1;
  int64_t subgroup = 0;
  int64_t threads = 1024;
  int64_t shared = 1 << 20;
  int64_t allocation = kMaxAllocation;
};

Restrictions read_restrictions() {
  Restrictions all;
  for (const std::string& item : split(environment("NIBBLE_VULKAN"), ',')) {
    if (item.empty()) continue;
    const std::string name = item.substr(0, item.find('='));
    int64_t* value = name == "matrices"     ? &all.matrices
                     : name == "dots"       ? &all.dots
                     : name == "subgroup"   ? &all.subgroup
                     : name == "threads"    ? &all.threads
                     : name == "shared"     ? &all.shared
                     : name == "allocation" ? &all.allocation
                                            : nullptr;
    const char* end = item.data() + item.size();
    const char* digits = std::min(item.data() + name.size() + 1, end);
    if (value == nullptr || digits == end || std::from_chars(digits, end, *value).ptr != end || *value < 0) {
      fail(
          "NIBBLE_VULKAN has '{}', but takes only matrices=, dots=, subgroup=, threads=, shared= and allocation= with "
          "a number",
          printable(item));
    }
  }
  return all;
}

// Calls list(count, items) for the count, and then for the items.
template <class Item, class List>
std::vector<Item> enumerate(const List& list, Item blank = {}) {
  uint32_t count = 0;
  list(&count, nullptr);
  std::vector<Item> items(count, blank);
  list(&count, items.data());
  items.resize(std::min<size_t>(count, items.size()));
  return items;
}

// The largest that the shaders can tile with.
std::optional<MatrixShape> choose_matrix_shape(const DeviceTraits& traits, int64_t most) {
  const auto shapes = enumerate<VkCooperativeMatrixPropertiesKHR>(
      [&](uint32_t* count, auto items) {
        vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR(traits.handle, count, items);
      },
      {.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR});
  const auto suits = [](int size) { return size == 8 || size == 16; };
  std::optional<MatrixShape> best;
  for (const VkCooperativeMatrixPropertiesKHR& one : shapes) {
    const MatrixShape shape{static_cast<int>(one.MSize), static_cast<int>(one.NSize), static_cast<int>(one.KSize)};
    const bool halves = one.AType == VK_COMPONENT_TYPE_FLOAT16_KHR && one.BType == VK_COMPONENT_TYPE_FLOAT16_KHR &&
                        one.CType == VK_COMPONENT_TYPE_FLOAT32_KHR && one.ResultType == VK_COMPONENT_TYPE_FLOAT32_KHR;
    if (!halves || one.scope != VK_SCOPE_SUBGROUP_KHR || one.saturatingAccumulation != VK_FALSE) continue;
    if (!suits(shape.m) || !suits(shape.n) || !suits(shape.k) || shape.m > traits.subgroup) continue;
    // Attention gives each subgroup m of its 64 queries.
    if (64 / shape.m * traits.subgroup > traits.max_threads) continue;
    const int size = shape.m * shape.n * shape.k;
    if (size <= most && (!best || size > best->m * best->n * best->k)) best = shape;
  }
  return best;
}

// All that a device of version 1.3 says about itself.
struct Report {
  std::set<std::string> extensions;
  VkPhysicalDeviceProperties2 core{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan11Properties limits11{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceVulkan12Properties limits12{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceVulkan13Properties limits13{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  VkPhysicalDeviceShaderCoreProperties2AMD amd{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
  VkPhysicalDeviceFeatures2 features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features features11{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features features12{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};

  explicit Report(VkPhysicalDevice device) {
    for (const VkExtensionProperties& extension : enumerate<VkExtensionProperties>([&](uint32_t* count, auto items) {
           vkEnumerateDeviceExtensionProperties(device, nullptr, count, items);
         })) {
      extensions.insert(extension.extensionName);
    }
    chain(core, limits11);
    chain(core, limits12);
    chain(core, limits13);
    if (extensions.contains(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(core, nvidia);
    if (extensions.contains(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) chain(core, amd);
    vkGetPhysicalDeviceProperties2(device, &core);
    chain(features, features11);
    chain(features, features12);
    if (extensions.contains(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME)) chain(features, matrices);
    vkGetPhysicalDeviceFeatures2(device, &features);
  }

  bool is_intel() const { return core.properties.vendorID == kIntel; }

  // Those of Intel's GPUs before Xe2, which alone have subgroups of 8, are slower than plain arithmetic.
  bool has_useful_matrices() const {
    return matrices.cooperativeMatrix != VK_FALSE && features12.shaderFloat16 != VK_FALSE &&
           features11.storageBuffer16BitAccess != VK_FALSE && !(is_intel() && limits13.minSubgroupSize == 8) &&
           vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR != nullptr;
  }
};

void choose_subgroup(const Report& report, const Restrictions& asked, DeviceTraits& traits) {
  const VkPhysicalDeviceVulkan13Properties& limits = report.limits13;
  traits.sets_subgroup = (limits.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
  // Intel's registers hold half as much for each lane of a subgroup of 32.
  const auto wanted = static_cast<uint32_t>(asked.subgroup != 0 ? asked.subgroup : report.is_intel() ? 16 : 32);
  traits.subgroup =
      static_cast<int>(traits.sets_subgroup ? std::clamp(wanted, limits.minSubgroupSize, limits.maxSubgroupSize)
                                            : report.limits11.subgroupSize);
  if (asked.subgroup != 0 && (asked.subgroup != traits.subgroup || !std::has_single_bit(wanted))) {
    traits.lack = fmt::format("it has no subgroups of {}, which NIBBLE_VULKAN asks for", asked.subgroup);
  }
  const VkPhysicalDeviceLimits& core = report.core.properties.limits;
  const int64_t by_subgroups =
      traits.sets_subgroup ? int64_t{limits.maxComputeWorkgroupSubgroups} * traits.subgroup : 1024;
  traits.max_threads = static_cast<int>(std::bit_floor<uint64_t>(std::min<int64_t>(
      {core.maxComputeWorkGroupInvocations, core.maxComputeWorkGroupSize[0], by_subgroups, asked.threads, 1024})));
}

// Some devices have one switch for several widths.
std::vector<uint32_t> subnormal_widths(const VkPhysicalDeviceVulkan12Properties& limits) {
  if (limits.shaderDenormPreserveFloat16 == VK_FALSE) return {};
  if (limits.denormBehaviorIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_ALL) return {16};
  if (limits.shaderDenormPreserveFloat64 == VK_FALSE) return {};
  if (limits.denormBehaviorIndependence == VK_SHADER_FLOAT_CONTROLS_INDEPENDENCE_32_BIT_ONLY) return {16, 64};
  if (limits.shaderDenormPreserveFloat32 == VK_FALSE) return {};
  return {16, 32, 64};
}

// One without graphics, if there is such, so that long work does not hold up the display.
std::optional<uint32_t> choose_queue_family(VkPhysicalDevice device) {
  const auto families = enumerate<VkQueueFamilyProperties>(
      [&](uint32_t* count, auto items) { vkGetPhysicalDeviceQueueFamilyProperties(device, count, items); });
  std::optional<uint32_t> chosen;
  for (uint32_t family = 0; family < families.size(); ++family) {
    if ((families[family].queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) continue;
    if ((families[family].queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0) return family;
    chosen = chosen.value_or(family);
  }
  return chosen;
}

// Version 1.3 itself promises addresses, timeline semaphores, full subgroups and the memory model.
std::string first_lack(const Report& report, const DeviceTraits& traits) {
  constexpr VkSubgroupFeatureFlags kOperations =
      VK_SUBGROUP_FEATURE_BASIC_BIT | VK_SUBGROUP_FEATURE_ARITHMETIC_BIT | VK_SUBGROUP_FEATURE_SHUFFLE_BIT;
  if (report.features.features.shaderInt64 == VK_FALSE) return "it lacks shaderInt64";
  if (report.limits12.shaderSignedZeroInfNanPreserveFloat32 == VK_FALSE) return "it does not preserve NaN";
  if ((report.limits11.subgroupSupportedOperations & kOperations) != kOperations) {
    return "it lacks subgroup arithmetic or shuffles";
  }
  if (traits.subgroup < kMinSubgroup || traits.subgroup > kMaxSubgroup) {
    return fmt::format("its subgroups have {} lanes, not {} to {}", traits.subgroup, kMinSubgroup, kMaxSubgroup);
  }
  if (traits.max_threads < kMinThreads) return fmt::format("its workgroups have fewer than {} threads", kMinThreads);
  if (traits.shared_bytes < kMinSharedBytes) return "it has less than 32 KiB of shared memory";
  return "";
}

DeviceTraits read_traits(VkPhysicalDevice device, const Restrictions& asked) {
  VkPhysicalDeviceProperties properties;
  vkGetPhysicalDeviceProperties(device, &properties);
  DeviceTraits traits{.handle = device, .name = printable(properties.deviceName), .type = properties.deviceType};
  const std::optional<uint32_t> family = choose_queue_family(device);
  if (properties.apiVersion < VK_API_VERSION_1_3 || !family) {
    traits.lack = family
                      ? fmt::format("its driver has Vulkan 1.{}, not 1.3", VK_API_VERSION_MINOR(properties.apiVersion))
                      : "it has no compute queue";
    return traits;
  }
  const Report report(device);
  traits.queue_family = *family;
  std::ranges::copy(report.limits11.deviceUUID, traits.uuid.begin());
  traits.driver = printable(fmt::format("{} {}", report.limits12.driverName, report.limits12.driverInfo));
  traits.shared_bytes = static_cast<int>(std::min<int64_t>(properties.limits.maxComputeSharedMemorySize, asked.shared));
  traits.max_allocation =
      static_cast<int64_t>(std::min<uint64_t>({report.limits11.maxMemoryAllocationSize, report.limits13.maxBufferSize,
                                               kMaxAllocation, static_cast<uint64_t>(asked.allocation)})) /
      kAlignment * kAlignment;
  const auto units = static_cast<int>(std::max(report.nvidia.shaderSMCount, report.amd.activeComputeUnitCount));
  traits.units = units != 0 ? units : traits.software() ? 2 : kUsualUnits;
  traits.reports_budget = report.extensions.contains(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  traits.subnormal_widths = subnormal_widths(report.limits12);
  choose_subgroup(report, asked, traits);
  if (traits.lack.empty()) traits.lack = first_lack(report, traits);
  // Lavapipe offers matrices at any size of subgroup, but is right only at 8.
  if (report.has_useful_matrices() && (!traits.software() || traits.subgroup == 8)) {
    traits.matrices = choose_matrix_shape(traits, asked.matrices);
  }
  const bool accelerated = report.limits13.integerDotProduct4x8BitPackedSignedAccelerated != VK_FALSE &&
                           report.limits13.integerDotProduct4x8BitPackedUnsignedAccelerated != VK_FALSE;
  traits.dot_products = (accelerated || traits.software()) && traits.subgroup >= 8 && asked.dots != 0;
  return traits;
}

}  // namespace

std::string DeviceTraits::describe() const {
  if (!lack.empty()) return fmt::format("{}, which cannot be used: {}", name, lack);
  return fmt::format("{} ({}{}{}; subgroups of {}, {}, {}{} of shared memory)", name, driver,
                     software()  ? "; software"
                     : unified() ? "; unified memory"
                                 : "",
                     repeats ? "; listed above too" : "", subgroup,
                     matrices ? fmt::format("cooperative matrices of {}x{}x{}", matrices->m, matrices->n, matrices->k)
                              : "no cooperative matrices",
                     dot_products ? "integer dot products, " : "", format_bytes(shared_bytes));
}

std::vector<DeviceTraits> find_devices() {
  const Restrictions asked = read_restrictions();
  VkInstance all = instance();
  std::vector<DeviceTraits> devices;
  for (VkPhysicalDevice device : enumerate<VkPhysicalDevice>(
           [&](uint32_t* count, auto items) { vkEnumeratePhysicalDevices(all, count, items); })) {
    devices.push_back(read_traits(device, asked));
  }
  if (devices.empty()) {
    fail("Vulkan finds no device. Check the GPU's driver and your access to /dev/dri, or use --device cpu");
  }
  // Two ranks must not take one GPU for two, as each would plan for all its memory.
  std::set<std::array<uint8_t, VK_UUID_SIZE>> seen;
  for (DeviceTraits& one : devices) one.repeats = one.lack.empty() && !seen.insert(one.uuid).second;
  std::ranges::stable_sort(
      devices, {}, [](const DeviceTraits& one) { return std::tuple(one.repeats, one.software(), one.unified()); });
  return devices;
}

}  // namespace nibble::vulkan
