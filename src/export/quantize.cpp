#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "base/log/log.h"
#include "export/error_feedback.h"
#include "export/rewrite.h"

namespace nibble {
namespace {

constexpr int kMinGroup = 32;
constexpr float kLargestNvfp4 = 448 * 6;

// Servers fuse the modules that agree in this, and need one scheme for them.
using Siblings = std::pair<int, std::string>;

Siblings siblings_of(const StoredModule& module) {
  const std::string& role = module.spec->role;
  const auto has = [&](std::string_view part) { return role.find(part) != std::string::npos; };
  if (role.starts_with("experts.")) return {module.spec->layer, "experts"};
  if (has(".gate_proj") || has(".up_proj")) return {module.spec->layer, role.substr(0, role.find('.'))};
  const bool opens = role == "q_proj" || role == "k_proj" || role == "v_proj" || has("in_proj") || has("_a_proj");
  return {module.spec->layer, opens ? "inputs" : role};
}

class Quantizer {
 public:
  Quantizer(const LoadPlan& plan, const QuantizeOptions& options, const ExportOptions& output)
      : plan_(plan),
        options_(options),
        output_(output),
        all_(list_modules(plan)),
        scheme_(options.scheme),
        pool_(output.threads) {
    choose_modules();
    if (options.bits != 0) spend_budget();
  }

  int64_t write() {
    const std::unique_ptr<Packer> packer = make_compressed_tensors_packer();
    Rewrite rewrite(plan_, all_, modules_, packer.get(), output_);
    std::map<const InputMoments*, ErrorFeedback> feedbacks;
    for_each_layer(true, [&](std::span<const StoredModule* const> modules, const Calibration::Inputs& inputs) {
      feedbacks.clear();
      const std::map<std::pair<Siblings, int>, float> largest = largest_weights(modules);
      for (const StoredModule* module : modules) {
        InputMoments* moments = moments_of(*module, inputs);
        const ErrorFeedback* feedback =
            moments == nullptr ? nullptr : &feedbacks.try_emplace(moments, *moments).first->second;
        const float global_scale =
            largest.empty() ? 1 : largest.at({siblings_of(*module), module->parts.front().expert}) / kLargestNvfp4;
        packer->write(*module, quantize(*module, importance_of(*module, moments), feedback, global_scale),
                      rewrite.writer());
        rewrite.finish_module(*module, read_bias(*module));
      }
    });
    return rewrite.finish();
  }

 private:
  // The head stays too, as other servers expect.
  void choose_modules() {
    const int least_group = std::clamp(scheme_.group, 1, kMinGroup);
    std::set<Siblings> ragged;
    for (const StoredModule& module : all_) {
      if (module.cols() % least_group != 0) ragged.insert(siblings_of(module));
    }
    for (const StoredModule& module : all_) {
      if (!module.is_plain()) {
        fail("{} is already quantized. `nibble convert --to bf16` gives a model to start from", module.name);
      }
      if (module.spec->layer == kAbsent || !is_worth_quantizing(*module.spec) || ragged.contains(siblings_of(module))) {
        continue;
      }
      modules_.push_back(&module);
      while (scheme_.group != kOneGroupPerRow && module.cols() % scheme_.group != 0) scheme_.group /= 2;
    }
    if (modules_.empty()) fail("no matrix of this model has whole groups of {}", least_group);
    if (scheme_.group != options_.scheme.group) {
      log_info("groups have {} weights, as {} does not divide every row", scheme_.group, options_.scheme.group);
    }
    // Loaders turn scales into the model's own type.
    const Element element = modules_.front()->parts.front().matrix->codes.element;
    if (scheme_.scales != ScaleKind::e4m3) scheme_.scales = element == Element::f16 ? ScaleKind::f16 : ScaleKind::bf16;
  }

  template <class Visit>
  void for_each_layer(bool with_products, const Visit& visit) {
    std::optional<Calibration> calibration;
    if (!options_.windows.empty()) calibration.emplace(plan_, options_.windows, with_products, pool_);
    for (auto first = modules_.begin(), end = first; first != modules_.end(); first = end) {
      const int layer = (*first)->spec->layer;
      end =
          std::find_if(first, modules_.end(), [&](const StoredModule* module) { return module->spec->layer != layer; });
      visit(std::span(first, end), calibration ? calibration->advance_to(layer) : Calibration::Inputs());
    }
  }

  static InputMoments* moments_of(const StoredModule& module, const Calibration::Inputs& inputs) {
    const auto found = inputs.find(module.parts.front().id);
    return found == inputs.end() ? nullptr : found->second.get();
  }

  static std::vector<float> importance_of(const StoredModule& module, const InputMoments* moments) {
    return moments == nullptr ? std::vector<float>(module.cols(), 1) : moments->squares;
  }

  // For NVFP4, in which siblings share a global scale. By expert too.
  std::map<std::pair<Siblings, int>, float> largest_weights(std::span<const StoredModule* const> modules) {
    std::map<std::pair<Siblings, int>, float> largest;
    for (const StoredModule* module : modules.first(scheme_.scales == ScaleKind::e4m3 ? modules.size() : 0)) {
      float& most = largest.try_emplace({siblings_of(*module), module->parts.front().expert}, 1e-20F).first->second;
      for (const float weight : decode_module(*module, pool_)) most = std::max(most, std::fabs(weight));
    }
    return largest;
  }

  CodedMatrix quantize(const StoredModule& module, std::span<const float> importance, const ErrorFeedback* feedback,
                       float global_scale) {
    const Scheme scheme =
        widened_.contains(siblings_of(module)) ? Scheme{CodeKind::int8, scheme_.scales, scheme_.group} : scheme_;
    const Rounder rounder(scheme, global_scale);
    CodedMatrix matrix{module.rows,
                       module.cols(),
                       scheme.codes,
                       scheme.scales,
                       scheme.group == kOneGroupPerRow ? module.cols() : scheme.group,
                       1,
                       global_scale};
    std::vector<float> weights = decode_module(module, pool_);
    std::vector<GroupScale> scales(matrix.rows * matrix.groups());
    matrix.codes.resize(weights.size());
    pool_.for_each(matrix.rows, [&](int64_t row, int /*thread*/) {
      for (int64_t index = row * matrix.groups(); index < (row + 1) * matrix.groups(); ++index) {
        const auto own = std::span(weights).subspan(index * matrix.group, matrix.group);
        scales[index] = rounder.search(own, importance.subspan(index * matrix.group - row * matrix.cols));
        if (feedback == nullptr) rounder.encode(own, scales[index], &matrix.codes[index * matrix.group]);
      }
    });
    if (feedback != nullptr) feedback->encode(weights, rounder, scales, matrix.group, matrix.codes, pool_);
    for (const GroupScale& scale : scales) {
      matrix.scales.push_back(scale.scale / global_scale);
      if (scheme.has_zeros) matrix.zeros.push_back(static_cast<uint8_t>(scale.zero));
    }
    return matrix;
  }

  // Of its outputs at 4 bits, as far as its inputs are uncorrelated.
  double relative_squared_error(const StoredModule& module, std::span<const float> importance) {
    constexpr int64_t kSampledRows = 128;
    const Rounder rounder(scheme_);
    const std::vector<float> weights = decode_module(module, pool_);
    const int64_t group = scheme_.group;
    double error = 0;
    double size = 1e-30;
    for (int64_t row = 0; row < module.rows; row += ceil_div(module.rows, kSampledRows)) {
      for (int64_t first = 0; first < module.cols(); first += group) {
        const auto own = std::span(weights).subspan(row * module.cols() + first, group);
        error += rounder.squared_error(own, importance.subspan(first), rounder.search(own, importance.subspan(first)));
        size += rounder.squared_error(own, importance.subspan(first), {});
      }
    }
    return error / size;
  }

  // Those get 8 bits whose error is largest for the bits that it takes.
  void spend_budget() {
    struct Claim {
      double error = 0;
      double weights = 0;
    };
    std::map<Siblings, Claim> claims;
    double weights = 0;
    double bits = 0;
    for (const StoredModule* module : modules_) {
      const int64_t groups = module->cols() / scheme_.group;
      weights += static_cast<double>(module->rows * module->cols());
      bits += static_cast<double>(module->rows * (4 * module->cols() + groups * (scheme_.has_zeros ? 20 : 16)));
    }
    if (bits > options_.bits * weights) {
      fail("--bits is {}, but 4-bit codes and their scales already take {:.3f}", options_.bits, bits / weights);
    }
    ProgressBar progress("measuring errors", std::ssize(modules_),
                         [](int64_t count) { return fmt::format("{} matrices", count); });
    for_each_layer(false, [&](std::span<const StoredModule* const> modules, const Calibration::Inputs& inputs) {
      for (const StoredModule* module : modules) {
        Claim& claim = claims[siblings_of(*module)];
        claim.error +=
            relative_squared_error(*module, importance_of(*module, moments_of(*module, inputs))) / module->spec->copies;
        claim.weights += static_cast<double>(module->rows * module->cols());
        progress.advance(1);
      }
      plan_.store->evict();
    });
    std::vector<std::pair<Siblings, Claim>> ranked(claims.begin(), claims.end());
    std::ranges::stable_sort(ranked, std::greater(),
                             [](const auto& entry) { return entry.second.error / entry.second.weights; });
    for (const auto& [siblings, claim] : ranked) {
      if (bits + 4 * claim.weights > options_.bits * weights) continue;
      bits += 4 * claim.weights;
      widened_.insert(siblings);
    }
  }

  const LoadPlan& plan_;
  const QuantizeOptions& options_;
  const ExportOptions& output_;
  std::vector<StoredModule> all_;
  std::vector<const StoredModule*> modules_;  // to quantize
  Scheme scheme_;
  std::set<Siblings> widened_;  // to 8 bits
  ThreadPool pool_;
};

}  // namespace

int64_t quantize_checkpoint(const LoadPlan& plan, const QuantizeOptions& options, const ExportOptions& output) {
  require_new_folder(output.source, output.folder);
  return Quantizer(plan, options, output).write();
}

}  // namespace nibble
