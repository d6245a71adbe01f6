#include "backend/rig.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <numbers>
#include <numeric>
#include <regex>

#include "backend/cpu/kernels.h"
#include "backend/vulkan/loader.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/os/environment.h"
#include "quant/sources/random_source.h"

namespace nibble::testing {
namespace {

constexpr int kNarrowFeedInputs = 64;

std::vector<Target> all_targets() {
  std::vector<Target> targets = cpu_targets();
  targets.push_back({DeviceKind::cuda, Precision::float32});
  targets.push_back({DeviceKind::cuda, Precision::fast});
  targets.push_back({DeviceKind::vulkan, Precision::float32});
  targets.push_back({DeviceKind::vulkan, Precision::fast});
  targets.push_back({DeviceKind::vulkan, Precision::fast, "plain"});
  return targets;
}

// Empty if it can be opened.
std::string why_missing(DeviceKind device) {
  try {
    ThreadPool pool(1);
    open_backend(device, {.pool = &pool});
    const bool too_slow = !Target{device}.gpu() && std::getenv("NIBBLE_REQUIRE_VULKAN") == nullptr;
    return too_slow ? "Vulkan is only in software, which scripts/on-lavapipe.sh tests" : "";
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace

std::vector<int32_t> scattered_columns(const Encoding& encoding, uint64_t seed) {
  std::vector<int32_t> order = shuffled(static_cast<int>(encoding.cols), seed);
  std::ranges::replace_if(order, [&](int32_t input) { return input >= encoding.inputs; }, -1);
  return order;
}

INSTANTIATE_TEST_SUITE_P(, Ops, ::testing::ValuesIn(all_targets()), [](const auto& test) { return test.param.name(); });

INSTANTIATE_TEST_SUITE_P(, CpuOps, ::testing::ValuesIn(cpu_targets()),
                         [](const auto& test) { return test.param.name(); });

bool Target::gpu() const {
  if (device != DeviceKind::vulkan) return device == DeviceKind::cuda;
  static const bool kHardware = !vulkan_devices().front().software;
  return kHardware;
}

std::string Target::name() const {
  if (device == DeviceKind::vulkan) {
    return precision == Precision::float32 ? "vulkan_float32"
           : instruction_set.empty()       ? "vulkan_fast"
                                           : "vulkan_plain_fast";
  }
  return fmt::format("{}_{}", gpu() ? "cuda" : "cpu_" + instruction_set,
                     precision == Precision::fast ? "fast" : "float32");
}

Rounding Target::rounding(int rows) const {
  constexpr double kFloat32 = 0x1p-20;  // sixteen roundings, all the same way
  constexpr double kBfloat16 = 0x1p-8;
  if (precision == Precision::float32) return {kFloat32, kFloat32, kFloat32, kFloat32};
  if (device != DeviceKind::cpu) return {kFloat32, kBfloat16, kBfloat16, kBfloat16};
  return {kFloat32, kFloat32, kFloat32, kBfloat16, true, rows >= 32};
}

std::vector<Target> cpu_targets() {
  std::vector<Target> targets;
  for (const cpu::Kernels* kernels : cpu::supported_kernels()) {
    targets.push_back({DeviceKind::cpu, Precision::float32, kernels->name});
    targets.push_back({DeviceKind::cpu, Precision::fast, kernels->name});
  }
  return targets;
}

void need_device(DeviceKind device) {
  static std::map<DeviceKind, std::string> reasons;
  if (!reasons.contains(device)) reasons[device] = why_missing(device);
  const std::string& reason = reasons[device];
  if (reason.empty()) return;
  if (std::getenv(device == DeviceKind::cuda ? "NIBBLE_REQUIRE_GPU" : "NIBBLE_REQUIRE_VULKAN") != nullptr) {
    FAIL() << reason;
  }
  GTEST_SKIP() << reason;
}

void Ops::SetUp() {
  if (target().device != DeviceKind::cpu) need_device(target().device);
}

VulkanRestriction::VulkanRestriction(const std::string& setting) : before_(environment("NIBBLE_VULKAN")) {
  setenv("NIBBLE_VULKAN", (before_ + ',' + setting).c_str(), 1);
}

VulkanRestriction::~VulkanRestriction() { setenv("NIBBLE_VULKAN", before_.c_str(), 1); }

void run_case(const std::string& name, const std::function<void()>& body) {
  const char* wanted = std::getenv("NIBBLE_TEST_CASE");
  if (wanted != nullptr && name.find(wanted) == std::string::npos) return;
  SCOPED_TRACE("case: " + name);
  try {
    body();
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

std::vector<float> random_floats(int64_t count, uint64_t seed, float deviation, float mean) {
  std::vector<float> values(count);
  uint64_t counter = mix_bits(seed);
  for (float& value : values) {
    const uint64_t bits = mix_bits(counter++);
    const float radius = std::sqrt(-2 * std::log(static_cast<float>((bits >> 40) + 1) * 0x1p-24F));
    const float angle = static_cast<float>(bits & 0xFFFFFF) * 0x1p-23F * std::numbers::pi_v<float>;
    value = mean + deviation * radius * std::cos(angle);
  }
  return values;
}

std::vector<int32_t> shuffled(int count, uint64_t seed) {
  std::vector<int32_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int at = count - 1; at > 0; --at) std::swap(order[at], order[mix_bits(mix_bits(seed) + at) % (at + 1)]);
  return order;
}

PlainNorm random_norm(int width, uint64_t seed) { return {random_floats(width, seed, 0.3F, 1), 0.05F}; }

std::vector<Format> all_formats(CodeKind codes) {
  if (code_bits(codes) > 8) return {{codes}};
  std::vector<Format> formats;
  for (const ScaleKind scales : {ScaleKind::f16, ScaleKind::bf16, ScaleKind::f32, ScaleKind::e8m0, ScaleKind::e4m3}) {
    for (const int group : {kOneGroupPerRow, 16, 32, 64, 128}) {
      formats.push_back({codes, scales, group});
      if (codes == CodeKind::int4 || codes == CodeKind::int8) formats.push_back({codes, scales, group, true});
    }
  }
  return formats;
}

Encoding MatrixSpec::encoding(const Target& target) const {
  const int multiple = device_costs(target.device, target.precision)->column_multiple();
  const int64_t cols = round_up(inputs, std::lcm(multiple, std::max(format.group, 1)));
  return {format.codes, format.scales, format.zeros, format.group, rows, inputs, cols};
}

std::string MatrixSpec::name() const {
  constexpr std::array kScales = {"", " f16", " bf16", " f32", " e8m0", " e4m3"};
  const auto rotation = [](const char* side, const Rotation& turn) {
    if (!turn) return std::string();
    return fmt::format(" {} {} {} (cut {}, {})", side, turn.matrix ? "rotation" : "hadamard", turn.size, turn.before,
                       turn.after);
  };
  return fmt::format("{}{}{} {}x{}{}{}{}{}{}", describe({format.codes, format.scales, format.zeros, format.group}),
                     kScales[static_cast<size_t>(format.scales)], format.zeros ? " zeros" : "", rows, inputs,
                     scattered ? " scattered" : "", bias ? " bias" : "",
                     transforms.input_factors.empty() ? "" : " factors", rotation("input", transforms.input),
                     rotation("output", transforms.output));
}

TableSource::TableSource(const Target& target, std::span<const float> values, int64_t width) {
  encoding_ = MatrixSpec{{CodeKind::f32}, std::ssize(values) / width, width}.encoding(target);
  bytes_.resize(1 + encoding_.rows * encoding_.bytes_per_row());
  for (int64_t row = 0; row < encoding_.rows; ++row) {
    std::memcpy(&bytes_[1 + row * encoding_.bytes_per_row()], &values[row * width], width * sizeof(float));
  }
}

void TableSource::read(int64_t first_row, int64_t rows, const RowBlock& block) const {
  std::copy_n(in_place() + first_row * encoding_.bytes_per_row(), rows * encoding_.bytes_per_row(), block.codes);
}

Rig::Rig(const Target& target, int max_tokens, Communicator* comm, int threads)
    : target_(target), limits_{max_tokens, max_tokens, max_tokens, max_tokens + 1}, pool_(threads) {
  static std::mutex environment;  // ranks are threads
  std::unique_lock lock(environment, std::defer_lock);
  if (target.device != DeviceKind::cuda) lock.lock();
  if (target.device == DeviceKind::cpu) setenv("NIBBLE_CPU_ISA", target.instruction_set.c_str(), 1);
  std::optional<VulkanRestriction> plain;
  if (target.device == DeviceKind::vulkan && target.instruction_set == "plain") plain.emplace("matrices=0,dots=0");
  backend_ = open_backend(target.device, {.precision = target.precision, .pool = &pool_, .comm = comm});
}

MatrixRef Rig::keep(const Matrix* matrix, const MatrixLoad& load) {
  program_.matrices.push_back({load.source->encoding(), load.transforms != nullptr});
  matrices_.push_back(matrix);
  return static_cast<MatrixRef>(matrices_.size()) - 1;
}

std::vector<LoadedMatrix> Rig::load(std::span<const MatrixSpec> specs, int64_t checked_rows) {
  std::vector<std::vector<float>> biases(specs.size());
  std::vector<MatrixLoad> loads;
  for (size_t index = 0; index < specs.size(); ++index) {
    const MatrixSpec& spec = specs[index];
    const Encoding encoding = spec.encoding(target_);
    auto order = spec.scattered ? scattered_columns(encoding, ++seed_) : std::vector<int32_t>();
    sources_.push_back(std::make_unique<RandomSource>(encoding, ++seed_, std::move(order)));
    if (spec.bias) biases[index] = random_floats(spec.rows, ++seed_);
    const bool transforms = spec.transforms.changes_input() || spec.transforms.output;
    loads.push_back(
        {sources_.back().get(), biases[index], transforms ? &spec.transforms : nullptr, spec.w8a8, spec.in_host});
  }
  const std::vector<const Matrix*> matrices = backend_->load_matrices(loads);
  std::vector<LoadedMatrix> loaded;
  for (size_t index = 0; index < specs.size(); ++index) {
    const MatrixSource& source = *loads[index].source;
    loaded.push_back(
        {keep(matrices[index], loads[index]), &source, {source, biases[index], specs[index].transforms, checked_rows}});
  }
  return loaded;
}

bool Rig::uses_w8a8(const MatrixSpec& spec, int rows, int experts) const {
  const bool ampere = std::regex_search(backend_->name(), std::regex(R"(\bA\d|RTX 30|Orin)"));
  return spec.w8a8 && target_.device == DeviceKind::cuda && target_.precision == Precision::fast &&
         rows > 64 * experts && rows * spec.rows * spec.inputs >= 1 << 29 &&
         (spec.format.codes == CodeKind::int8 || !ampere);
}

MatrixRef Rig::load_table(std::span<const float> values, int64_t width) {
  const MatrixLoad load = {sources_.emplace_back(std::make_unique<TableSource>(target_, values, width)).get()};
  return keep(backend_->load_matrices({&load, 1})[0], load);
}

VectorRef Rig::load(const std::vector<float>& values) {
  if (values.empty()) return kAbsent;
  program_.vectors.push_back({values});
  return static_cast<VectorRef>(program_.vectors.size()) - 1;
}

std::optional<Norm> Rig::load(const std::optional<PlainNorm>& norm) {
  if (!norm) return std::nullopt;
  return Norm{load(norm->weight), norm->epsilon};
}

BufferRef Rig::buffer(int width, bool float32) {
  program_.buffers.push_back({width + 24, float32});
  return static_cast<BufferRef>(program_.buffers.size()) - 1;
}

CacheRef Rig::cache(KvCache cache, int pages) {
  cache.plane = 1;
  cache.offset = 1024;
  backend_->allocate_pool({pages, 2, backend_->costs().page_bytes(cache) / cache.kv_heads * cache.part_heads() + 1536});
  program_.caches = {cache};
  return 0;
}

int Rig::states(const StateLayout& layout, int first_block, int count) {
  program_.state = {first_block + layout.blocks(), layout.block_floats() * 4};
  PoolShape pool{0, 2, int64_t{3} * program_.state.block_bytes + 256};
  const int pages = pool.pages_for(program_.state);
  pool.pages = pages * count;
  backend_->allocate_pool(pool);
  return pages;
}

Feed Rig::feed(std::vector<float> table, int width) {
  table.resize(size_t{kTokens + 1} * width, std::numeric_limits<float>::quiet_NaN());
  const EmbedOp op = {.table = load_table(table, width), .output = buffer(width, true)};
  add(op);
  return {op.output, width};
}

Feed Rig::random_feed(int width, float deviation) {
  return feed(random_floats(int64_t{kTokens} * width, ++seed_, deviation), width);
}

Feed Rig::narrow_feed(int width) {
  if (target_.device == DeviceKind::vulkan) return random_feed(width, 1.5F);  // it has no narrow buffers
  // A token must give the same row in any step, and the CPU rounds dense weights only in large ones.
  const Format format = target_.gpu() ? kBf16 : kFp8;
  const ProjectOp op = {.input = random_feed(kNarrowFeedInputs, 2).buffer,
                        .matrices = {load({{{format, width, kNarrowFeedInputs}}}, 0)[0].matrix},
                        .output = buffer(width, false)};
  add(op);
  return {op.output, width};
}

Executable* Rig::operator->() {
  if (!executable_) executable_ = backend_->compile(program_, matrices_, limits_);
  return executable_.get();
}

StepOutput Rig::sample(const Sampling& sampling) {
  (*this)->sample(sampling);
  return (*this)->output();
}

Step Rig::random_step(int rows) {
  Step step;
  for (int row = 0; row < rows; ++row) step.tokens.push_back(static_cast<int32_t>(mix_bits(++seed_) % kTokens));
  const int prompt = rows <= 64 ? 0 : rows - 3;
  if (prompt != 0) step.sequences.push_back({.rows = prompt});
  for (int row = prompt; row < rows; ++row) step.sequences.push_back({row, 1, 1});
  return step;
}

Results Rig::read(BufferRef buffer, int width) { return {(*this)->read(buffer, width), static_cast<size_t>(width)}; }

const Row& Memo::operator()(std::span<const float> input) {
  const auto [entry, fresh] = known_.try_emplace({input.begin(), input.end()});
  if (fresh) entry->second = compute_(exact(input));
  return entry->second;
}

::testing::AssertionResult matches(const Results& results, double relative_error,
                                   const std::function<Row(size_t row)>& expected) {
  const size_t rows = results.values.size() / results.width;
  std::string first_wrong;
  size_t compared = 0;
  size_t wrong = 0;
  size_t last_row = 0;
  size_t lowest_col = results.width;
  size_t highest_col = 0;
  for (size_t row = 0; row < rows; ++row) {
    const Row wanted = expected(row);
    for (size_t col = 0; col < results.width; ++col) {
      const double found = results.values[row * results.width + col];
      const bool known = !wanted.empty() && !std::isnan(wanted[col].mean);
      const Value value = known ? rounded(wanted[col], relative_error) : Value{found};
      const double tolerance = 6 * std::sqrt(value.variance) + 1e-30;
      compared += known ? 1 : 0;
      if (std::fabs(found - value.mean) <= tolerance) continue;
      if (wrong++ == 0) {
        first_wrong = fmt::format("row {}, column {} is {:.8g}, not ", row, col, found) +
                      (known ? fmt::format("{:.8g} +- {:.2g}", value.mean, tolerance) : "finite");
      }
      last_row = row;
      lowest_col = std::min(lowest_col, col);
      highest_col = std::max(highest_col, col);
    }
  }
  if (wrong == 0 && compared != 0) return ::testing::AssertionSuccess();
  if (wrong == 0) return ::testing::AssertionFailure() << "there was nothing to compare";
  return ::testing::AssertionFailure() << fmt::format(
             "in [{}, {}] results, {}. {} are wrong of {} compared, up to row {} and in columns {} to {}", rows,
             results.width, first_wrong, wrong, compared, last_row, lowest_col, highest_col);
}

}  // namespace nibble::testing
