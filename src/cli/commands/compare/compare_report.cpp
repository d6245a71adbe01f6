#include "cli/commands/compare/compare_report.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

namespace nibble {
namespace {

constexpr size_t kMatricesListed = 5;
constexpr size_t kRunTokens = 32;

struct Estimate {
  double mean = 0;
  double margin = 0;  // of its 95% confidence interval
};

// Neighbouring tokens are alike, so the spread is that of the sums of runs of them.
Estimate estimate(const std::vector<double>& values) {
  const auto count = static_cast<double>(values.size());
  const double mean = std::reduce(values.begin(), values.end()) / count;
  const size_t run = std::clamp<size_t>(values.size() / 16, 1, kRunTokens);
  std::vector<double> sums((values.size() + run - 1) / run);
  for (size_t at = 0; at < values.size(); ++at) sums[at / run] += values[at] - mean;
  const auto runs = static_cast<double>(sums.size());
  const double variance =
      std::inner_product(sums.begin(), sums.end(), sums.begin(), 0.0) * runs / std::max(runs - 1, 1.0);
  return {mean, (1.96 + 2.5 / std::max(runs - 1, 1.0)) * std::sqrt(variance) / count};  // near Student's t
}

// Token by token, which cancels most of the text's own spread.
Estimate added_surprise(const ScoredModel& model, const ScoredModel& original) {
  std::vector<double> added(model.scores.surprises.size());
  std::ranges::transform(model.scores.surprises, original.scores.surprises, added.begin(), std::minus());
  return estimate(added);
}

double percentile_99(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() * 99 / 100];
}

std::string title_of(const ScoredModel& model) {
  return printable(model.name) + (model.variant.empty() ? "" : ", " + model.variant);
}

double perplexity(const ScoredModel& model) { return std::exp(estimate(model.scores.surprises).mean); }
double bits_per_weight(const ScoredModel& model) {
  return 8 * static_cast<double>(model.bytes) / static_cast<double>(model.parameters);
}

std::span<const MatrixDistance> furthest(const Distances& distances) {
  const size_t differing = std::ranges::find(distances.all, 0, &MatrixDistance::error) - distances.all.begin();
  return std::span(distances.all).first(std::min(differing, kMatricesListed));
}

std::string table_of(const CompareReport& report) {
  std::vector<std::vector<std::string>> rows = {{"Model", "Size", "Bits", "Perplexity"}};
  const auto add_model = [&](const ScoredModel& model) -> std::vector<std::string>& {
    const double margin = perplexity(model) * std::sinh(estimate(model.scores.surprises).margin);
    return rows.emplace_back(std::vector{title_of(model), format_bytes(model.bytes),
                                         fmt::format("{:.2f}", bits_per_weight(model)),
                                         fmt::format("{:.3f} ± {:.3f}", perplexity(model), margin)});
  };
  if (report.original) {
    rows.front().insert(rows.front().end(), {"Change", "KL divergence", "99th", "Top-1 agreement"});
    add_model(*report.original);
  }
  for (const ScoredModel& model : report.candidates) {
    std::vector<std::string>& row = add_model(model);
    if (!report.original) continue;
    const Estimate added = added_surprise(model, *report.original);
    const Estimate divergence = estimate(model.scores.divergences);
    const Estimate agreement = estimate(model.scores.agreements);
    row.insert(row.end(), {fmt::format("{:+.1f}% ± {:.1f}", 100 * std::expm1(added.mean),
                                       100 * std::exp(added.mean) * std::sinh(added.margin)),
                           fmt::format("{:.4f} ± {:.4f}", divergence.mean, divergence.margin),
                           fmt::format("{:.3f}", percentile_99(model.scores.divergences)),
                           fmt::format("{:.1f}% ± {:.1f}", 100 * agreement.mean, 100 * agreement.margin)});
  }
  std::vector<size_t> widths(rows.front().size());
  for (const std::vector<std::string>& row : rows) {
    for (size_t col = 0; col < row.size(); ++col) widths[col] = std::max(widths[col], row[col].size());
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    text += fmt::format("{:{}}", row.front(), widths.front());
    for (size_t col = 1; col < row.size(); ++col) text += fmt::format("  {:>{}}", row[col], widths[col]);
    text += '\n';
  }
  return text;
}

// A column for each layer, on a scale that all the candidates share.
std::string chart_of(const std::vector<double>& errors, double highest) {
  constexpr int kLines = 4;
  constexpr std::array kEighths = {" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};
  std::string text;
  for (int line = kLines - 1; line >= 0; --line) {
    text += fmt::format("  {:>7} │", line == kLines - 1 ? fmt::format("{:.1f}%", 100 * highest) : "");
    for (const double error : errors) {
      text += kEighths[std::clamp<int64_t>(std::lround(8 * (kLines * error / highest - line)), 0, 8)];
    }
    text += '\n';
  }
  return text + fmt::format("  {:>7} └{:─<{}}\n", "0", "", errors.size());
}

std::string details_of(const ScoredModel& model, double highest) {
  const std::vector<double>& errors = model.scores.layer_errors;
  std::string text = fmt::format("\n{}\n", title_of(model));
  if (highest > 0) {
    text += fmt::format("  Relative error after each layer, 0 to {}, on the first tokens\n{}", errors.size() - 1,
                        chart_of(errors, highest));
  }
  const Distances& distances = model.distances;
  if (furthest(distances).empty()) return text + "  Every matrix equals the original's.\n";
  text += fmt::format("  Matrices furthest from the original, by relative error (median {:.1f}%)\n",
                      100 * distances.median);
  for (const MatrixDistance& matrix : furthest(distances)) {
    text += fmt::format("  {:6.1f}%  {}\n", 100 * matrix.error, printable(matrix.name));
  }
  if (distances.caveat.empty()) return text;
  return text +
         fmt::format("  These distances are meaningless here: {}. Judge by the KL divergence.\n", distances.caveat);
}

Json interval_of(const Estimate& value, double (*convert)(double)) {
  return {convert(value.mean - value.margin), convert(value.mean + value.margin)};
}

Json to_json(std::span<const MatrixDistance> matrices) {
  Json list = Json::array();
  for (const MatrixDistance& matrix : matrices) list.push_back({{"name", matrix.name}, {"error", matrix.error}});
  return list;
}

Json to_json(const ScoredModel& model, const std::optional<ScoredModel>& original) {
  const auto exponential = [](double value) { return std::exp(value); };
  Json entry = {{"model", model.name},
                {"weight_bytes", model.bytes},
                {"bits_per_weight", bits_per_weight(model)},
                {"perplexity", perplexity(model)},
                {"perplexity_interval", interval_of(estimate(model.scores.surprises), exponential)}};
  if (!original) return entry;
  const Estimate divergence = estimate(model.scores.divergences);
  const Estimate agreement = estimate(model.scores.agreements);
  entry.update(
      {{"original_perplexity", perplexity(*original)},
       {"perplexity_ratio_interval", interval_of(added_surprise(model, *original), exponential)},
       {"kl_divergence", divergence.mean},
       {"kl_divergence_interval", interval_of(divergence, [](double value) { return std::max(value, 0.0); })},
       {"kl_divergence_p99", percentile_99(model.scores.divergences)},
       {"top1_agreement", agreement.mean},
       {"top1_agreement_interval", interval_of(agreement, [](double value) { return std::clamp(value, 0.0, 1.0); })},
       {"layer_errors", model.scores.layer_errors},
       {"median_matrix_error", model.distances.median},
       {"furthest_matrices", to_json(furthest(model.distances))},
       {"matrix_caveat", model.distances.caveat.empty() ? Json() : Json(model.distances.caveat)}});
  return entry;
}

}  // namespace

std::string to_text(const CompareReport& report) {
  std::string text = fmt::format("{}\nOver {} tokens; ± is a 95% interval.", table_of(report),
                                 report.candidates.front().scores.surprises.size());
  if (!report.original) return text + " Lower is better, between models with one tokenizer.\n";
  text += " Judge by the KL divergence, in nats a token: 0 is the original, and lower is closer.\n";
  double highest = 0;
  for (const ScoredModel& model : report.candidates) {
    highest = std::max(highest, std::ranges::max(model.scores.layer_errors));
  }
  for (const ScoredModel& model : report.candidates) text += details_of(model, highest);
  return text;
}

// The first candidate's figures also stand at the top.
std::string to_json(const CompareReport& report) {
  Json document = {{"tokens", report.candidates.front().scores.surprises.size()}};
  document.update(to_json(report.candidates.front(), report.original));
  for (const ScoredModel& model : report.candidates) {
    Json entry = to_json(model, report.original);
    if (report.original) entry["matrices"] = to_json(model.distances.all);
    document["candidates"].push_back(std::move(entry));
  }
  return to_json_report(document);
}

}  // namespace nibble
