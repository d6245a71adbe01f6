#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "backend/devices.h"
#include "backend/reference.h"

namespace nibble::testing {

// A device at a precision. Its name, such as cpu_avx2_fast or cuda_float32, ends the name of each test.
struct Target {
  DeviceKind device = DeviceKind::cpu;
  Precision precision = Precision::fast;
  std::string instruction_set;  // for Vulkan, "plain" forgoes cooperative matrices and integer dot products

  // Whether it is hardware that takes real models' sizes in moments, which Vulkan in software is not.
  bool gpu() const;
  std::string name() const;
  // In a step of at most so many rows.
  Rounding rounding(int rows = std::numeric_limits<int>::max()) const;
};

std::vector<Target> cpu_targets();

// For SetUp(). Skips the test without the device, or fails it if NIBBLE_REQUIRE_GPU or NIBBLE_REQUIRE_VULKAN says so.
void need_device(DeviceKind device);

// Weakens the Vulkan devices that are opened while it lasts.
class VulkanRestriction {
 public:
  explicit VulkanRestriction(const std::string& setting);
  ~VulkanRestriction();
  VulkanRestriction(const VulkanRestriction&) = delete;
  VulkanRestriction& operator=(const VulkanRestriction&) = delete;

 private:
  std::string before_;
};

// Runs on every target that this machine has.
class Ops : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  static const Target& target() { return GetParam(); }
};

// Runs on every instruction set.
class CpuOps : public Ops {};

// Names the case in any failure, and reports an exception without ending the test. If NIBBLE_TEST_CASE is set, only
// the cases whose names contain it run.
void run_case(const std::string& name, const std::function<void()>& body);

// These cross the kernels' regimes. Sizes come back, as a GPU replays what it recorded for a size.
inline const std::vector<int> kBatches = {1, 2, 7, 16, 17, 33, 64, 130, 600, 1, 7, 5, 1, 16, 3, 4, 6, 64, 8};

// Normally distributed.
std::vector<float> random_floats(int64_t count, uint64_t seed, float deviation = 1, float mean = 0);
std::vector<int32_t> shuffled(int count, uint64_t seed);
std::vector<int32_t> scattered_columns(const Encoding& encoding, uint64_t seed);

struct Format {
  CodeKind codes = CodeKind::bf16;
  ScaleKind scales = ScaleKind::none;
  int group = kOneGroupPerRow;
  bool zeros = false;
};

inline constexpr Format kBf16 = {};
inline constexpr Format kGptq = {CodeKind::int4, ScaleKind::f16, 128};
inline constexpr Format kAwq = {CodeKind::int4, ScaleKind::f16, 64, true};
inline constexpr Format kInt4 = {CodeKind::int4, ScaleKind::bf16, 128};
inline constexpr Format kInt8 = {CodeKind::int8, ScaleKind::bf16, 128};
inline constexpr Format kMxfp4 = {CodeKind::fp4, ScaleKind::e8m0, 32};
inline constexpr Format kNvfp4 = {CodeKind::fp4, ScaleKind::e4m3, 16};
inline constexpr Format kFp8 = {CodeKind::fp8, ScaleKind::f32};
inline constexpr Format kFp8Blocks = {CodeKind::fp8, ScaleKind::f32, 128};
inline constexpr Format kNf4 = {CodeKind::table4, ScaleKind::f32, 64};

// Every pairing of the kind with scales, groups and zeros.
std::vector<Format> all_formats(CodeKind codes);

struct MatrixSpec {
  Format format;
  int64_t rows = 0;
  int64_t inputs = 0;
  bool scattered = false;  // has a column order
  bool bias = false;
  Transforms transforms;
  bool w8a8 = false;
  bool in_host = false;

  int input_width() const { return static_cast<int>(inputs - transforms.input.before - transforms.input.after); }
  int output_width() const { return static_cast<int>(rows - transforms.output.before - transforms.output.after); }
  Encoding encoding(const Target& target) const;
  std::string name() const;
};

// Dense float32 values, offered in place at an odd address.
class TableSource final : public MatrixSource {
 public:
  TableSource(const Target& target, std::span<const float> values, int64_t width);

  void read(int64_t first_row, int64_t rows, const RowBlock& block) const override;
  const std::byte* in_place() const override { return &bytes_[1]; }

 private:
  std::vector<std::byte> bytes_;
};

struct LoadedMatrix {
  MatrixRef matrix = kAbsent;
  const MatrixSource* source = nullptr;
  PlainMatrix plain;
};

// A buffer that every step fills from its tokens.
struct Feed {
  BufferRef buffer = kAbsent;
  int width = 0;
};

// What a buffer held after a step.
struct Results {
  std::vector<float> values;
  size_t width = 0;

  std::span<const float> operator[](size_t row) const { return std::span(values).subspan(row * width, width); }
};

// A backend and a program for it, with the means to fill its buffers through its own ops.
class Rig {
 public:
  // Steps draw on few tokens, so that a row's reference can serve again. The next token fills a row with NaN.
  static constexpr int kTokens = 37;
  static constexpr int kPoisonToken = kTokens;

  Rig(const Target& target, int max_tokens, Communicator* comm = nullptr, int threads = 3);

  Backend& backend() const { return *backend_; }
  // Whether it takes up a matrix's leave to quantize its input, in a product of so many rows.
  bool uses_w8a8(const MatrixSpec& spec, int rows, int experts = 1) const;
  StepLimits& limits() { return limits_; }
  ExpertCacheOptions& expert_cache() { return program_.expert_cache; }
  const Program& program() const { return program_; }

  // Random weights. About `checked_rows` of each have a reference.
  std::vector<LoadedMatrix> load(std::span<const MatrixSpec> specs, int64_t checked_rows = 300);
  MatrixRef load_table(std::span<const float> values, int64_t width);
  VectorRef load(const std::vector<float>& values);
  std::optional<Norm> load(const std::optional<PlainNorm>& norm);
  // Wider than asked, as buffers are shared between ops.
  BufferRef buffer(int width, bool float32);
  // The only one, but it lies as if there were others around it in the pool.
  CacheRef cache(KvCache cache, int pages);
  // Of one layer, after some blocks of another. Gives the pages that one of them takes.
  int states(const StateLayout& layout, int first_block, int count);
  void add(Op op) { program_.ops.push_back(std::move(op)); }

  // These add ops. A float32 buffer that takes each token's row of `table`:
  Feed feed(std::vector<float> table, int width);
  Feed random_feed(int width, float deviation = 1);
  // A buffer that may be narrower than float32, which only a product can fill.
  Feed narrow_feed(int width);

  // The program is compiled at the first use of these.
  Executable* operator->();
  StepOutput sample(const Sampling& sampling);
  Results read(BufferRef buffer, int width);
  Results read(const Feed& feed) { return read(feed.buffer, feed.width); }

  // Prompts and decoding sequences, with random tokens that differ from call to call.
  Step random_step(int rows);

 private:
  MatrixRef keep(const Matrix* matrix, const MatrixLoad& load);

  Target target_;
  StepLimits limits_;
  uint64_t seed_ = 0;
  ThreadPool pool_;
  std::vector<std::unique_ptr<MatrixSource>> sources_;
  std::unique_ptr<Backend> backend_;
  Program program_;
  std::vector<const Matrix*> matrices_;
  std::unique_ptr<Executable> executable_;
};

// Remembers the reference for each input.
class Memo {
 public:
  explicit Memo(std::function<Row(const Row&)> compute) : compute_(std::move(compute)) {}
  const Row& operator()(std::span<const float> input);

 private:
  std::function<Row(const Row&)> compute_;
  std::map<std::vector<float>, Row> known_;
};

// Every result must be finite, and within six deviations of any reference after a last rounding by `relative_error`.
// `expected` may return an empty row. A failure gives the first wrong element and the extent of the wrong ones.
::testing::AssertionResult matches(const Results& results, double relative_error,
                                   const std::function<Row(size_t row)>& expected);

PlainNorm random_norm(int width, uint64_t seed);

}  // namespace nibble::testing
