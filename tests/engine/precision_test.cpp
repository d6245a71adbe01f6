#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <map>
#include <numeric>

#include "backend/cuda/loader.h"
#include "backend/devices.h"
#include "base/numbers.h"
#include "engine/ranks/weights.h"
#include "plan/lowering.h"
#include "plan/program/cache_layout.h"
#include "support/files.h"

// The fast precision against float32, op by op, on what a model really computes. Both get float32's inputs, so that no
// error hides behind those of earlier ops, and no rounding can change a router's choice.
namespace nibble::testing {
namespace {

constexpr int kPrompt = 45;
constexpr int kPages = 3;  // for each cache group
// Rounding to bf16, or to int8 in blocks, costs up to 2^-8 of a value. An op chains a few roundings, and a softmax or a
// gate magnifies them.
constexpr double kMaxError = 16 * 0x1p-8;

// A model's program, cut into one for each op.
class CutModel {
 public:
  CutModel(const LoadPlan& plan, DeviceKind device, Precision precision)
      : backend_(open_backend(device, {.precision = precision, .pool = &pool_})),
        program_(lower(plan, {.costs = &backend_->costs()})),
        weights_(plan, 0, program_, *backend_, pool_),
        layout_(lay_out_caches(program_.caches, backend_->costs())) {
    layout_.state_pages =
        layout_.place(program_.caches, backend_->costs(), 1, program_.state).pages_for(program_.state);
    const int pages = kPages * groups() + layout_.state_pages;
    backend_->allocate_pool(layout_.place(program_.caches, backend_->costs(), pages, program_.state));
    for (const Op& op : program_.ops) {
      Program one = program_;
      one.ops = {op};
      ops_.push_back(backend_->compile(
          one, weights_.matrices(),
          {kPrompt, 1, kPrompt, kPages * kPageTokens, layout_.tables(), int64_t{kStateTables} * pages}));
    }
  }

  const Program& program() const { return program_; }

  // Gives every buffer, and then any logits.
  std::vector<std::vector<float>> run(size_t op, std::span<const int32_t> tokens, int position,
                                      const std::vector<std::vector<float>>& buffers) {
    Step step;
    step.add_sequence(tokens, position);
    for (int group = 0; group < groups(); ++group) {
      step.add_table(0, std::array{group, groups() + group, 2 * groups() + group});
    }
    std::vector<int32_t> state(layout_.state_pages);
    std::iota(state.begin(), state.end(), kPages * groups());
    for (int table = groups(); table < layout_.tables(); ++table) step.add_table(0, state);
    step.output_rows.resize(tokens.size());
    std::iota(step.output_rows.begin(), step.output_rows.end(), 0);

    Executable& executable = *ops_[op];
    const auto count = static_cast<BufferRef>(program_.buffers.size());
    for (BufferRef ref = 0; ref < count; ++ref) executable.write(ref, program_.buffers[ref].width, buffers[ref]);
    executable.forward(step);
    std::vector<std::vector<float>> results(count + 1);
    for (BufferRef ref = 0; ref < count; ++ref) results[ref] = executable.read(ref, program_.buffers[ref].width);
    if (!std::holds_alternative<LogitsOp>(program_.ops[op])) return results;
    executable.sample({std::vector<SamplingRow>(tokens.size(), {.wants_logits = true})});
    results.back().assign(executable.output().logits.begin(), executable.output().logits.end());
    return results;
  }

 private:
  int groups() const { return static_cast<int>(layout_.groups.size()); }

  ThreadPool pool_{2};
  std::unique_ptr<Backend> backend_;
  Program program_;
  Weights weights_;
  CacheLayout layout_;
  std::vector<std::unique_ptr<Executable>> ops_;
};

// Sums of squares, over the values of a row that an op changed.
struct RowError {
  double error = 0;
  double size = 0;  // of what it added, if it accumulates
};

std::vector<RowError> row_errors(std::span<const float> before, std::span<const float> exact,
                                 std::span<const float> fast, size_t rows) {
  std::vector<RowError> errors(rows);
  const size_t width = exact.size() / rows;
  for (size_t row = 0; row < rows; ++row) {
    double change = 0;
    for (size_t at = row * width; at < (row + 1) * width; ++at) {
      const double old = before.empty() ? 0 : before[at];
      if (exact[at] == old) continue;
      errors[row].error += std::pow(fast[at] - exact[at], 2);
      errors[row].size += std::pow(exact[at], 2);
      change += std::pow(exact[at] - old, 2);
    }
    errors[row].size = std::min(errors[row].size, change);
  }
  return errors;
}

// Of the worst row. One whose terms happen to cancel keeps their error, so no row counts as smaller than the median.
double relative_error(std::vector<RowError> rows) {
  std::ranges::sort(rows, {}, &RowError::size);
  double worst = 0;
  for (const RowError& row : rows) {
    if (std::isnan(row.error)) return row.error;
    if (row.error != 0) worst = std::max(worst, std::sqrt(row.error / std::max(row.size, rows[rows.size() / 2].size)));
  }
  return worst;
}

void compare_ops(const std::filesystem::path& folder, DeviceKind device) {
  const LoadPlan plan = plan_load(folder, {});
  plan.findings.throw_problems();
  CutModel exact(plan, device, Precision::float32);
  CutModel fast(plan, device, Precision::fast);
  std::map<std::pair<size_t, size_t>, std::vector<RowError>> errors;  // by op and buffer
  int position = 0;
  for (const size_t rows : {kPrompt, 1, 1}) {
    std::vector<int32_t> tokens(rows);
    for (size_t row = 0; row < rows; ++row) {
      tokens[row] = static_cast<int32_t>(mix_bits(position + row) % plan.spec->vocab);
    }
    std::vector<std::vector<float>> buffers;
    for (const BufferShape& shape : exact.program().buffers) buffers.emplace_back(rows * shape.width);
    buffers.emplace_back();
    for (size_t op = 0; op < exact.program().ops.size(); ++op) {
      const auto wanted = exact.run(op, tokens, position, buffers);
      const auto found = fast.run(op, tokens, position, buffers);
      for (size_t index = 0; index < buffers.size(); ++index) {
        std::ranges::copy(row_errors(buffers[index], wanted[index], found[index], rows),
                          std::back_inserter(errors[{op, index}]));
      }
      buffers = wanted;
    }
    position += static_cast<int>(rows);
  }
  double worst = 0;
  for (const auto& [place, rows] : errors) {
    const std::string_view name = std::visit([](const auto& op) { return op.kName; }, exact.program().ops[place.first]);
    EXPECT_LE(relative_error(rows), kMaxError) << folder.filename() << ", op " << place.first << ": " << name;
    worst = std::max(worst, relative_error(rows));
  }
  EXPECT_GT(worst, 0) << folder.filename() << " is not rounded at all";
  ::testing::Test::RecordProperty(folder.filename(), std::to_string(worst));
}

void compare_checkpoints(DeviceKind device) {
  if (const char* folder = std::getenv("NIBBLE_TEST_MODEL")) return compare_ops(folder, device);
  for (const auto& entry : std::filesystem::directory_iterator(data_folder() / "checkpoints")) {
    compare_ops(entry.path(), device);
  }
}

TEST(FastPrecision, FollowsFloat32OpByOpOnTheCpu) { compare_checkpoints(DeviceKind::cpu); }

TEST(FastPrecision, FollowsFloat32OpByOpOnTheGpu) {
  if (cuda_device_count() != 0) return compare_checkpoints(DeviceKind::cuda);
  if (std::getenv("NIBBLE_REQUIRE_GPU") != nullptr) FAIL() << "there is no GPU";
  GTEST_SKIP() << "there is no GPU";
}

}  // namespace
}  // namespace nibble::testing
