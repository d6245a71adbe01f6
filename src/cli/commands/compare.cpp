#include <algorithm>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/log/progress_bar.h"
#include "base/os/text_file.h"
#include "cli/commands/commands.h"
#include "cli/commands/matrix_distance.h"
#include "cli/commands/sample_text.h"
#include "cli/startup.h"

namespace nibble {
namespace {

constexpr int kWindowTokens = 512;
constexpr int kStepTokens = 64;
constexpr size_t kMatricesListed = 5;

// Gives a model's whole distribution at each position of a window, a few positions at a time.
class LogitReader {
 public:
  LogitReader(const LoadPlan& plan, const ModelOptions& options, int window)
      : model_(plan, options.placement,
               {.context = window, .allow_long_context = true, .sequences = 1, .step_tokens = kStepTokens}),
        cache_(model_.leader().memory().layout, model_.leader().memory().pages, false),
        pages_(cache_.new_tables("")) {}

  // [tokens, vocab]. Position 0 starts a new window.
  std::span<const float> logits(std::span<const int32_t> tokens, int first_position) {
    const auto rows = static_cast<int>(tokens.size());
    if (first_position == 0) cache_.release(pages_);
    Step step;
    cache_.trim(pages_, first_position);
    cache_.extend(pages_, first_position + rows, step.copies);
    step.add_sequence(tokens, first_position);
    cache_.add_to(pages_, step);
    for (int row = 0; row < rows; ++row) step.output_rows.push_back(row);
    model_.forward(step);
    model_.sample({.rows = std::vector<SamplingRow>(rows, {.wants_logits = true})});
    const StepOutput output = model_.output();
    if (const auto bad = std::ranges::find(output.tokens, kNonFiniteLogits, &SampledToken::token);
        bad != output.tokens.end()) {
      fail("the logits at position {} are not finite. `nibble check --deep` finds the weights at fault",
           first_position + (bad - output.tokens.begin()));
    }
    return output.logits;
  }

 private:
  LoadedModel model_;
  PagedCache cache_;
  PageTables pages_;
};

double log_sum_exp(std::span<const float> logits) {
  const float most = std::ranges::max(logits);
  double total = 0;
  for (const float logit : logits) total += std::exp(logit - most);
  return most + std::log(total);
}

struct Totals {
  int64_t tokens = 0;
  double surprise = 0;
  double original_surprise = 0;
  double divergence = 0;
  int64_t agreements = 0;

  // `original` may be empty.
  void add(std::span<const float> ours, std::span<const float> original, int32_t next) {
    const double our_total = log_sum_exp(ours);
    ++tokens;
    surprise += our_total - ours[next];
    if (original.empty()) return;
    const double their_total = log_sum_exp(original);
    original_surprise += their_total - original[next];
    for (size_t token = 0; token < ours.size(); ++token) {
      const double theirs = original[token] - their_total;
      divergence += std::exp(static_cast<float>(theirs)) * (theirs - (ours[token] - our_total));
    }
    agreements +=
        std::ranges::max_element(ours) - ours.begin() == std::ranges::max_element(original) - original.begin() ? 1 : 0;
  }

  double mean(double total) const { return total / static_cast<double>(tokens); }
};

// Each window starts as the text does, with any token that the tokenizer puts first.
std::vector<std::vector<int32_t>> cut_windows(const Tokenizer& tokenizer, const std::string& text, int window,
                                              int vocab) {
  std::vector<int32_t> opening = tokenizer.encode("", true);
  opening.resize(std::min<size_t>(opening.size(), 1));
  std::vector<std::vector<int32_t>> windows;
  for (const int32_t token : tokenizer.encode(text, false)) {
    if (token >= vocab) {
      fail("the tokenizer gives token {}, which is outside the model's vocabulary of {}", token, vocab);
    }
    if (windows.empty() || std::ssize(windows.back()) == window) windows.push_back(opening);
    windows.back().push_back(token);
  }
  std::erase_if(windows, [](const std::vector<int32_t>& tokens) { return tokens.size() < 2; });
  if (windows.empty()) fail("the text is too short to score: it needs at least two tokens");
  return windows;
}

Totals score(const std::vector<std::vector<int32_t>>& windows, size_t vocab, LogitReader& quantized,
             LogitReader* original) {
  int64_t total = 0;
  for (const std::vector<int32_t>& window : windows) total += std::ssize(window) - 1;
  ProgressBar progress("scoring the text", total, [](int64_t tokens) { return fmt::format("{} tokens", tokens); });
  Totals totals;
  for (const std::vector<int32_t>& window : windows) {
    for (int first = 0; first + 1 < std::ssize(window); first += kStepTokens) {
      const std::span<const int32_t> tokens =
          std::span(window).subspan(first, std::min<size_t>(kStepTokens, window.size() - 1 - first));
      const std::span<const float> ours = quantized.logits(tokens, first);
      const std::span<const float> theirs =
          original == nullptr ? std::span<const float>() : original->logits(tokens, first);
      for (size_t row = 0; row < tokens.size(); ++row) {
        totals.add(ours.subspan(row * vocab, vocab), theirs.empty() ? theirs : theirs.subspan(row * vocab, vocab),
                   window[first + row + 1]);
      }
      progress.advance(std::ssize(tokens));
    }
  }
  return totals;
}

void print_json(const Totals& totals, const std::optional<Distances>& distances) {
  Json report = {{"tokens", totals.tokens}, {"perplexity", std::exp(totals.mean(totals.surprise))}};
  if (distances) {
    report["original_perplexity"] = std::exp(totals.mean(totals.original_surprise));
    report["kl_divergence"] = std::max(0.0, totals.mean(totals.divergence));
    report["top1_agreement"] = totals.mean(static_cast<double>(totals.agreements));
    report["median_matrix_error"] = distances->median;
    report["furthest_matrices"] = Json::array();
    for (const MatrixDistance& matrix : distances->furthest) {
      report["furthest_matrices"].push_back({{"name", matrix.name}, {"error", matrix.error}});
    }
    report["matrix_caveat"] = distances->caveat.empty() ? Json() : Json(distances->caveat);
  }
  std::cout << report.dump(2, ' ', true, Json::error_handler_t::replace) << '\n';
}

void print_text(const Totals& totals, const std::optional<Distances>& distances) {
  const double perplexity = std::exp(totals.mean(totals.surprise));
  std::cout << fmt::format("Tokens           {}\nPerplexity       {:.3f}", totals.tokens, perplexity);
  if (!distances) {
    std::cout << '\n';
    return;
  }
  const double original = std::exp(totals.mean(totals.original_surprise));
  std::cout << fmt::format(
      ", original {:.3f} ({:+.1f}%)\nKL divergence    {:.4f} nats a token\nTop-1 agreement  {:.1f}%\n\n", original,
      100 * (perplexity / original - 1), std::max(0.0, totals.mean(totals.divergence)),
      100 * totals.mean(static_cast<double>(totals.agreements)));
  if (distances->furthest.empty()) {
    std::cout << "Every matrix equals the original's.\n";
  } else {
    std::cout << fmt::format("Matrices furthest from the original, by relative error (median {:.1f}%)\n",
                             100 * distances->median);
  }
  for (const MatrixDistance& matrix : distances->furthest) {
    std::cout << fmt::format("  {:6.1f}%  {}\n", 100 * matrix.error, printable(matrix.name));
  }
  if (!distances->caveat.empty()) {
    std::cout << fmt::format("These distances are meaningless here: {}. Judge by the KL divergence.\n",
                             distances->caveat);
  }
}

Options options_for_original(Options options) {
  options.model.location.model = options.compare.original;
  options.model.location.revision = "main";
  options.text = {.skip_tokenizer = true};
  if (options.compare.exact_original) options.model.placement.precision = Precision::float32;
  return options;
}

}  // namespace

int compare(const Options& options) {
  if (options.model.plan.random_weights) fail_usage("compare needs real weights, not --load-format dummy");
  const std::string text =
      options.compare.text_file.empty() ? std::string(kSampleText) : read_text_file(options.compare.text_file);
  const ModelHeaders files = find_model(options);
  const std::filesystem::path& folder = files.folder;
  const LoadPlan plan = plan_or_refuse(folder, options);
  const Options for_original = options_for_original(options);
  std::optional<LoadPlan> original_plan;
  std::optional<Distances> distances;
  if (!options.compare.original.empty()) {
    original_plan = plan_or_refuse(find_model(for_original).folder, options);
    distances = measure_distances(plan, *original_plan, kMatricesListed);
  }

  const int64_t asked = options.model.memory.context;
  const auto window = static_cast<int>(
      std::max<int64_t>(2, asked != 0 ? asked : std::min<int64_t>(kWindowTokens, plan.spec->default_context)));
  const ChatModel chat(tokenizer_folder(folder, options));
  chat.require_tokenizer();
  std::vector<std::vector<int32_t>> windows;
  try {
    windows = cut_windows(chat.tokenizer(), text, window, plan.spec->vocab);
  } catch (const Error& error) {
    fail("{}: {}", options.compare.text_file.empty() ? "the built-in text" : options.compare.text_file, error.what());
  }
  LogitReader quantized(plan, options.model, window);
  std::optional<LogitReader> original;
  if (original_plan) original.emplace(*original_plan, for_original.model, window);
  const Totals totals = score(windows, plan.spec->vocab, quantized, original ? &*original : nullptr);
  (options.json ? print_json : print_text)(totals, distances);
  return 0;
}

}  // namespace nibble
