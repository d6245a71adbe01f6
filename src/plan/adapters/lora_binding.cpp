#include "plan/adapters/lora_binding.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <unordered_map>

#include "base/strings.h"
#include "plan/program/adapter_layout.h"

namespace nibble {
namespace {

constexpr std::string_view kEndingOfA = ".lora_A.weight";
constexpr std::string_view kEndingOfB = ".lora_B.weight";
constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kInnerLayer = ".base_layer";
// The modules that transformers puts around a language model. A tower's layers lie under others.
constexpr std::string_view kWrappers = ".model.language_model.text_model.backbone.transformer.bert.roberta.";

struct StoredPair {
  const Tensor* a = nullptr;
  const Tensor* b = nullptr;
};

// A matrix, as some of the rows of a module.
struct Target {
  MatrixId id = kAbsent;
  const Place* place = nullptr;
};

// What a pair adapts.
struct Module {
  std::string name;  // as the config's patterns know it
  std::span<const Target> targets;
  int expert = 0;
};

class LoraBinder {
 public:
  LoraBinder(const LoraConfig& config, const ModelSpec& spec, std::string_view prefix)
      : config_(config), spec_(spec), wrappers_(fmt::format("{}{}", kWrappers, prefix)) {
    for (MatrixId id = 0; id < std::ssize(spec.matrices); ++id) {
      for (const Place& place : spec.matrices[id].places) {
        std::vector<Target>& targets = targets_[place.module];
        if (targets.empty() || targets.back().id != id) targets.push_back({id, &place});
        if (place.shape.experts == 0) continue;
        const size_t dot = place.module.rfind('.');
        stacks_.emplace(place.module.substr(0, dot), place.module.substr(dot));
      }
    }
  }

  LoraBinding bind(std::span<const Tensor> tensors, Findings& findings) {
    if (tensors.empty()) fail("its weights hold no tensors");
    for (const Tensor& tensor : tensors) findings.attempt([&] { take(tensor); });
    for (const auto& entry : stored_) findings.attempt([&] { bind_pair(entry.first, entry.second); });
    return std::move(binding_);
  }

 private:
  void take(const Tensor& tensor) {
    std::string_view name = tensor.name;
    const bool is_a = name.ends_with(kEndingOfA);
    if (!is_a && !name.ends_with(kEndingOfB)) {
      fail(
          "{} is neither a lora_A nor a lora_B weight. nibble does not implement adapters that change embeddings, "
          "biases or whole modules",
          name);
    }
    if (!is_wide_float(tensor.dtype) || tensor.shape.size() != 2) {
      fail("{} is {}, but must be a matrix of F32, BF16 or F16", name, tensor.form());
    }
    name.remove_suffix(kEndingOfA.size());
    if (name.starts_with(kPeftPrefix)) name.remove_prefix(kPeftPrefix.size());
    StoredPair& pair = stored_[std::string(name)];
    (is_a ? pair.a : pair.b) = &tensor;
  }

  // The base's files may spell the way to its layers otherwise than the model that was trained.
  std::string local_name(std::string_view name) const {
    for (size_t dot = 0; (dot = name.find('.')) != std::string_view::npos; name.remove_prefix(dot + 1)) {
      if (!contains(wrappers_, fmt::format(".{}", name.substr(0, dot + 1)))) break;
    }
    return std::string(name);
  }

  std::span<const Target> targets_of(const std::string& local) const {
    const auto found = targets_.find(local);
    return found == targets_.end() ? std::span<const Target>() : found->second;
  }

  Module find_module(const std::string& name) const {
    const std::string local = local_name(name);
    if (const auto targets = targets_of(local); !targets.empty()) {
      return {config_.targets_parameter(name + ".weight") ? name + ".weight" : name, targets};
    }
    for (size_t dot = local.find('.'); dot != std::string::npos; dot = local.find('.', dot + 1)) {
      uint16_t expert = 0;
      const auto [end, error] = std::from_chars(&local[dot + 1], local.data() + local.size(), expert);
      if (error != std::errc()) continue;
      const auto targets = targets_of(local.substr(0, dot + 1) + '#' + end);
      if (!targets.empty()) return {name, targets, expert};
    }
    return find_stack(name);
  }

  // PEFT wraps a module once for each of its parameters, and names none. The first is the innermost.
  Module find_stack(const std::string& name) const {
    const std::string outer = replace_all(name, kInnerLayer, "");
    const std::string local = local_name(outer);
    std::vector<Module> targeted;
    for (auto [stack, end] = stacks_.equal_range(local); stack != end; ++stack) {
      const Module module{outer + stack->second, targets_of(local + stack->second)};
      if (config_.targets_parameter(module.name) && std::ranges::count(targeted, module.name, &Module::name) == 0) {
        targeted.push_back(module);
      }
    }
    const size_t depth = (name.size() - outer.size()) / kInnerLayer.size();
    if (depth < targeted.size()) return targeted[targeted.size() - 1 - depth];
    fail(
        "it adapts {}, which is no matrix of this {} language model. It is for another base, or for a tower, on which "
        "nibble does not implement adapters",
        name, spec_.family);
  }

  void bind_pair(const std::string& name, const StoredPair& stored) {
    if (stored.a == nullptr || stored.b == nullptr) {
      fail("{}{} is missing, though the other of its pair is there", name,
           stored.a == nullptr ? kEndingOfA : kEndingOfB);
    }
    // What the model never computes, such as the keys of a layer that reads another's, cannot change an answer.
    const auto is_unneeded = [local = local_name(name) + '.'](const Unneeded& one) {
      return local.starts_with(one.prefix);
    };
    if (std::ranges::any_of(spec_.unneeded, is_unneeded)) return;
    const Module module = find_module(name);
    const Target& any = module.targets.front();
    if (!adaptable_[any.id]) {
      fail("it adapts {}, and nibble does not implement adapters there. Leave that out of target_modules", name);
    }
    if (module.expert >= spec_.matrices[any.id].copies) {
      fail("it adapts {}, but the base has {} experts there", name, spec_.matrices[any.id].copies);
    }
    const LoraPair whole = view(module.name, stored, any.place->shape);
    const int stacked = any.place->shape.experts;
    for (const auto& [id, place] : module.targets) {
      binding_[id].resize(spec_.matrices[id].copies);
      for (int index = 0; index < std::max(stacked, 1); ++index) {
        LoraPair& pair = binding_[id][module.expert + index];
        if (pair.rank != 0) fail("it adapts {} twice, under two names", name);
        pair = whole;
        // An expert has a run of A's rows, but every so many of B's columns.
        for (LoraFactor* factor : {&pair.a, &pair.b}) {
          factor->first = factor->tensor == stored.a ? int64_t{index} * pair.rank * factor->rank_step : index;
        }
        pair.b.first += place->first_row * pair.b.step;
        pair.b.step *= place->row_step;
      }
    }
  }

  // Of the whole module, or of its first expert.
  LoraPair view(const std::string& name, const StoredPair& stored, const ModuleShape& shape) const {
    const int rank = config_.rank(name);
    if (rank > kMaxLoraRank) fail("{} has rank {}, and nibble's limit is {}", name, rank, kMaxLoraRank);
    const int experts = std::max(shape.experts, 1);
    const int64_t ranks = int64_t{rank} * experts;
    const auto fits = [&](int64_t inputs, int64_t outputs) {
      return stored.a->shape == std::vector{ranks, inputs} && stored.b->shape == std::vector{outputs, ranks};
    };
    const bool usual = fits(shape.cols, shape.rows);
    const bool exchanged = shape.experts != 0 && fits(shape.rows, shape.cols) &&
                           (!usual || (config_.assumes_inputs_first() && !shape.inputs_first));
    if (!usual && !exchanged) {
      fail(
          "{} has a lora_A of {} and a lora_B of {}, but at rank {} this base needs [{}, {}] and [{}, {}]. The adapter "
          "is for another base",
          name, stored.a->form(), stored.b->form(), rank, ranks, shape.cols, shape.rows, ranks);
    }
    const LoraFactor a{stored.a, 0, stored.a->shape[1], 1};
    const LoraFactor b{stored.b, 0, experts, ranks};
    return {exchanged ? b : a, exchanged ? a : b, rank, config_.scale(name)};
  }

  const LoraConfig& config_;
  const ModelSpec& spec_;
  std::string wrappers_;
  std::vector<bool> adaptable_ = adaptable_matrices(spec_);
  std::unordered_map<std::string, std::vector<Target>> targets_;  // by module
  std::multimap<std::string, std::string> stacks_;                // a module's parameters, each after its dot
  std::map<std::string, StoredPair> stored_;
  LoraBinding binding_{spec_.matrices.size()};
};

}  // namespace

std::vector<bool> adaptable_matrices(const ModelSpec& spec) {
  std::vector<bool> adaptable;
  adaptable.reserve(spec.matrices.size());
  for (const MatrixSpec& matrix : spec.matrices) {
    adaptable.push_back(matrix.places.front().shape.kind != ModuleClass::embedding);
  }
  if (spec.decoder.head != kAbsent) adaptable[spec.decoder.head] = false;
  for (const LatentAttentionSpec* attention : spec.decoder.bodies<LatentAttentionSpec>()) {
    adaptable[attention->kv_up] = false;
  }
  return adaptable;
}

LoraBinding bind_lora(std::span<const Tensor> tensors, const LoraConfig& config, const ModelSpec& spec,
                      std::string_view prefix, Findings& findings) {
  return LoraBinder(config, spec, prefix).bind(tensors, findings);
}

}  // namespace nibble
