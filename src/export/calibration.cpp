#include "export/calibration.h"

#include <algorithm>
#include <utility>

#include "backend/devices.h"
#include "base/overloaded.h"
#include "engine/cache/paged_cache.h"
#include "engine/ranks/weights.h"
#include "export/blas.h"
#include "plan/lowering.h"

namespace nibble {
namespace {

struct Capture {
  BufferRef buffer = kAbsent;
  std::shared_ptr<InputMoments> moments;
};

// Puts an op before each product that keeps a copy of its input.
class Capturing {
 public:
  Capturing(Program& program, bool with_products) : program_(program), with_products_(with_products) {
    const Overloaded watch{[&](const ProjectOp& op) { keep(op.input, op.norm, op.matrices); },
                           [&](const GatedOp& op) { keep(op.input, op.norm, {op.up, op.gate}); },
                           [&](const MoeOp& op) {
                             // Every expert is calibrated on every token, as few would reach it otherwise.
                             const Expert first = op.experts.front().value();
                             const Expert last = op.experts.back().value();
                             keep(op.input, op.norm, {first.up, first.gate, last.up, last.gate});
                           },
                           [](const auto& /*multiplies_nothing*/) {}};
    for (Op& op : std::exchange(program.ops, {})) {
      std::visit(watch, op);
      program.ops.push_back(std::move(op));
    }
  }

  std::vector<Capture> captures;
  Calibration::Inputs inputs;

 private:
  void keep(BufferRef input, const std::optional<Norm>& norm, const std::vector<MatrixRef>& readers) {
    const auto width = static_cast<int>(program_.matrices[readers.front()].cols.count);
    const auto moments = std::make_shared<InputMoments>(InputMoments{
        width, std::vector<float>(width), std::vector<float>(with_products_ ? int64_t{width} * width : 0)});
    captures.push_back({static_cast<BufferRef>(program_.buffers.size()), moments});
    program_.buffers.push_back({width, true});
    program_.ops.emplace_back(AddOp{input, width, norm, width, captures.back().buffer, false});
    for (const MatrixRef matrix : readers) {
      if (matrix != kAbsent) inputs[program_.matrices[matrix].source] = moments;
    }
  }

  Program& program_;
  bool with_products_;
};

void add_rows(InputMoments& moments, const std::vector<float>& rows) {
  for (size_t first = 0; first < rows.size(); first += moments.size) {
    for (int col = 0; col < moments.size; ++col) moments.squares[col] += rows[first + col] * rows[first + col];
  }
  if (moments.products.empty()) return;
  blas::add_outer_products(rows.data(), static_cast<int>(rows.size()) / moments.size, moments.size,
                           moments.products.data());
}

}  // namespace

Calibration::Calibration(const LoadPlan& plan, std::span<const std::vector<int32_t>> windows, bool with_products,
                         ThreadPool& pool)
    : plan_(plan), windows_(windows), with_products_(with_products), pool_(pool), residuals_(windows.size()) {
  const StackSpec& stack = plan.spec->decoder;
  const auto shares = [](const AttentionSpec* attention) { return attention->math.kv_source == KvSource::other_layer; };
  if (stack.layer_inputs || std::ranges::any_of(stack.bodies<AttentionSpec>(), shares)) {
    fail("this model's layers share inputs or caches, so nibble cannot calibrate them one at a time. Leave out --text");
  }
  blas::use_threads(pool.size());
}

Calibration::Inputs Calibration::advance_to(int layer) {
  while (layer_ < layer) run_layer(false);
  return run_layer(true);
}

Calibration::Inputs Calibration::run_layer(bool measures) {
  const auto longest = static_cast<int>(std::ranges::max_element(windows_, {}, &std::vector<int32_t>::size)->size());
  const std::unique_ptr<Backend> backend = open_backend(DeviceKind::cpu, {.pool = &pool_});
  const DeviceCosts& costs = backend->costs();
  Program program = lower_layer(plan_, {0, &costs, longest, true}, layer_++);
  const Weights weights(plan_, 0, program, *backend, pool_);
  const Capturing capturing(program, with_products_ && measures);

  CacheLayout layout = lay_out_caches(program.caches, costs);
  layout.state_pages = layout.place(program.caches, costs, 1, program.state).pages_for(program.state);
  const auto pages = static_cast<int>(layout.pages_held(longest, longest));
  if (pages != 0) backend->allocate_pool(layout.place(program.caches, costs, pages, program.state));
  const std::unique_ptr<Executable> executable =
      backend->compile(std::move(program), weights.matrices(), {longest, 1, 1, longest, layout.tables()});
  PagedCache cache(layout, pages, false);
  const int hidden = plan_.spec->decoder.hidden;
  for (size_t window = 0; window < windows_.size(); ++window) {
    PageTables tables = cache.new_tables("");
    Step step;
    cache.extend(tables, static_cast<int>(windows_[window].size()), step.copies);
    step.add_sequence(windows_[window], 0);
    cache.add_to(tables, step);
    executable->write(kResidualBuffer, hidden, residuals_[window]);
    executable->forward(step);
    residuals_[window] = executable->read(kResidualBuffer, hidden);
    for (const Capture& capture : capturing.captures) {
      add_rows(*capture.moments, executable->read(capture.buffer, capture.moments->size));
    }
    cache.release(tables);
  }
  return capturing.inputs;
}

}  // namespace nibble
