#include <algorithm>
#include <deque>
#include <optional>

#include "backend/vulkan/device/commands.h"
#include "backend/vulkan/executable.h"
#include "backend/vulkan/matrix_loader.h"
#include "base/stopwatch.h"

namespace nibble::vulkan {
namespace {

class VulkanBackend final : public Backend {
 public:
  VulkanBackend(const BackendOptions& options, ForEach for_each)
      : options_(options), for_each_(for_each), costs_(options.precision), gpu_(options.gpu) {}

  std::string name() const override { return gpu_.traits().describe(); }
  const DeviceCosts& costs() const override { return costs_; }
  DeviceMemory memory() const override { return gpu_.measure_memory(); }

  double measure_read_bandwidth() override {
    constexpr int kPasses = 8;
    const DeviceTraits& traits = gpu_.traits();
    const int64_t most = traits.software() ? int64_t{128} << 20 : traits.max_allocation;
    const int64_t pieces = std::min({memory().free / 2, traits.max_allocation, most}) / kPieceBytes;
    const Allocation data = gpu_.heaps().allocate(pieces * kPieceBytes, Memory::device, "measuring bandwidth");
    const auto seconds_for = [&](int passes) {
      const int threads = gpu_.threads(256);
      Commands commands(gpu_);
      if (passes == 1) commands.clear(*data, pieces * kPieceBytes);
      for (int pass = 0; pass < passes; ++pass) {
        commands.dispatch({&shaders::read_through, threads},
                          {std::min<int64_t>(ceil_div(pieces, int64_t{4} * threads), kMaxWorkgroups)},
                          ReadArgs{data->address, static_cast<int>(pieces)});
      }
      const Stopwatch stopwatch;
      gpu_.wait(commands.submit());
      return stopwatch.seconds();
    };
    seconds_for(1);
    return kPasses * static_cast<double>(pieces * kPieceBytes) / seconds_for(kPasses);
  }

  std::vector<const Matrix*> load_matrices(std::span<const MatrixLoad> loads) override {
    if (!loader_) loader_.emplace(gpu_, *options_.pool, for_each_);
    std::vector<const Matrix*> matrices;
    for (std::unique_ptr<GpuMatrix>& matrix : loader_->load(loads)) {
      matrices.push_back(matrices_.emplace_back(std::move(matrix)).get());
    }
    return matrices;
  }

  void allocate_pool(const PoolShape& pool) override {
    loader_.reset();  // its memory is in no plan
    Pool& own = pools_.emplace_back(Pool{.shape = pool});
    if (pool.bytes() == 0) return;
    const int64_t page_bytes = pool.planes * pool.slot_bytes;
    const int64_t most_pages = std::max<int64_t>(gpu_.traits().max_allocation / page_bytes, 1);
    own.shape.pages = static_cast<int>(ceil_div(pool.pages, ceil_div(pool.pages, most_pages)));
    for (int64_t first = 0; first < pool.pages; first += own.shape.pages) {
      own.allocations.push_back(gpu_.allocate(own.shape.bytes(), "the KV cache"));
    }
  }

  void allocate_host_pages(int pages) override {
    Pool& own = pools_.back();
    const int64_t page_bytes = own.shape.planes * own.shape.slot_bytes;
    const int64_t most_pages = std::max<int64_t>(gpu_.traits().max_allocation / page_bytes, 1);
    for (int64_t first = 0; first < pages; first += most_pages) {
      const int64_t count = std::min(most_pages, pages - first);
      const Place place = gpu_.allocate(count * page_bytes, "the prefix cache in host memory", Memory::host);
      for (int64_t page = 0; page < count; ++page) own.host_pages.push_back(place + page * page_bytes);
    }
  }

  std::unique_ptr<Executable> compile(Program program, std::span<const Matrix* const> matrices,
                                      const StepLimits& limits) override {
    loader_.reset();
    return make_executable({gpu_, costs_, pools_.back(), options_.precision, options_.graphs, options_.comm},
                           std::move(program), matrices, limits);
  }

 private:
  BackendOptions options_;
  ForEach for_each_;
  Costs costs_;
  Gpu gpu_;
  std::vector<std::unique_ptr<GpuMatrix>> matrices_;
  std::optional<MatrixLoader> loader_;
  std::deque<Pool> pools_{1};  // the first is empty
};

std::vector<VulkanDevice> list_devices() {
  std::vector<VulkanDevice> devices;
  for (const DeviceTraits& traits : find_devices()) {
    devices.push_back({traits.describe(), traits.lack.empty(), traits.software(), traits.beats_cpu()});
  }
  return devices;
}

std::unique_ptr<Backend> open(const BackendOptions& options, ForEach for_each) {
  return std::make_unique<VulkanBackend>(options, for_each);
}

}  // namespace
}  // namespace nibble::vulkan

extern "C" __attribute__((visibility("default"))) const nibble::vulkan::Module nibble_vulkan_module = {
    NIBBLE_VULKAN_MODULE_VERSION, nibble::vulkan::list_devices, nibble::vulkan::open};
