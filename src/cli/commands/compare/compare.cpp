#include <deque>
#include <iostream>

#include "cli/commands/commands.h"
#include "cli/commands/compare/compare_report.h"
#include "cli/startup.h"
#include "quant/sources/rounded_source.h"

namespace nibble {
namespace {

struct PlannedModel {
  explicit PlannedModel(Options own)
      : options(std::move(own)), folder(find_model(options).folder), plan(plan_or_refuse(folder, options)) {}

  Options options;
  std::filesystem::path folder;
  LoadPlan plan;
};

// Only the first model's tokenizer is used.
Options options_for(Options options, const std::string& model) {
  options.model.location.model = model;
  options.model.location.revision = "main";
  options.text = {.skip_tokenizer = true};
  return options;
}

Options options_for_original(const Options& options) {
  Options own = options_for(options, options.compare.others.back());
  if (options.compare.exact_original) own.model.placement.precision = Precision::float32;
  own.model.plan.must_be_quantized = false;
  own.model.plan.quantize = own.model.plan.quantize_rest = std::nullopt;
  return own;
}

ScoredModel describe(const PlannedModel& model) {
  const Binding& binding = *model.plan.binding;
  ScoredModel scored{model.options.model.location.model, binding.stored_bytes, binding.parameters};
  for (MatrixId id = 0; id < std::ssize(binding.matrices); ++id) {
    for (int expert = 0; const QuantMatrix& matrix : binding.matrices[id]) {
      const std::optional<CodeKind> codes = model.plan.codes_at_load(id, expert++);
      if (!codes) continue;
      scored.variant = "quantized at load";
      scored.bytes += matrix.rows.count * (rounded_encoding(1, matrix.cols.count, *codes, 1).bytes_per_row() -
                                           matrix.cols.count * matrix.codes.bits / 8);
    }
  }
  return scored;
}

}  // namespace

int compare(const Options& given) {
  if (given.model.plan.random_weights) fail_usage("compare needs real weights, not --load-format dummy");
  const std::vector<std::string>& others = given.compare.others;
  Options options = given;
  options.model.plan.keeps_layer_outputs = !others.empty();
  // All are planned first, so that no fault waits for the slow part.
  std::deque<PlannedModel> candidates;
  const PlannedModel& first = candidates.emplace_back(options);
  for (size_t index = 0; index + 1 < others.size(); ++index) {
    candidates.emplace_back(options_for(options, others[index]));
  }
  std::optional<PlannedModel> original;
  if (!others.empty()) original.emplace(options_for_original(options));
  CompareReport report;
  for (const PlannedModel& model : candidates) {
    ScoredModel& scored = report.candidates.emplace_back(describe(model));
    if (original) scored.distances = measure_distances(model.plan, original->plan);
    model.plan.store->evict();
  }

  Scoring scoring(read_windows(options.compare.text_file, first.folder, first.plan, options));
  if (original) {
    report.original = describe(*original);
    if (options.compare.exact_original) report.original->variant = "in float32";
    report.original->scores = scoring.score_original(original->plan, original->options.model);
    original.reset();
  }
  for (ScoredModel& scored : report.candidates) {
    scored.scores = scoring.score_candidate(candidates.front().plan, candidates.front().options.model);
    candidates.pop_front();
  }
  std::cout << (options.json ? to_json(report) : to_text(report));
  return 0;
}

}  // namespace nibble
