#include "formats/readers/compressed_tensors/transform_config.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <mutex>

#include "base/error.h"

namespace nibble {
namespace {

constexpr std::array<std::string_view, 6> kLocations = {"input",   "output",       "q_attn",
                                                        "k_cache", "weight_input", "weight_output"};

std::string tensor_ending(std::string_view scheme, std::string_view location, std::string_view part) {
  return fmt::format(".{}_{}.{}", scheme, location, part);
}

struct StoredRotation {
  const Tensor* matrix = nullptr;
  const Tensor* permutation = nullptr;
  bool transposed = false;
  bool normalized = false;

  std::vector<float> read() const {
    const int64_t size = matrix->shape.front();
    const std::vector<float> stored = matrix->floats();
    std::vector<int64_t> order(size);
    const std::vector<float> indices = permutation != nullptr ? permutation->floats() : std::vector<float>();
    for (int64_t i = 0; i < size; ++i) {
      if (!indices.empty() && !(indices[i] >= 0 && indices[i] < static_cast<float>(size))) {
        fail("{} holds the index {}, which is out of range. The export is damaged", permutation->name, indices[i]);
      }
      order[i] = indices.empty() ? i : static_cast<int64_t>(indices[i]);
    }
    const float factor = normalized ? 1 / std::sqrt(static_cast<float>(size)) : 1;
    std::vector<float> values(size * size);
    for (int64_t row = 0; row < size; ++row) {
      for (int64_t col = 0; col < size; ++col) {
        values[transposed ? col * size + row : row * size + col] = stored[order[row] * size + order[col]] * factor;
      }
    }
    return values;
  }
};

DeferredFloats read_once(const StoredRotation& stored) {
  struct Shared {
    std::mutex mutex;
    std::shared_ptr<const std::vector<float>> values;
  };
  return [stored, shared = std::make_shared<Shared>()] {
    const std::scoped_lock lock(shared->mutex);
    if (!shared->values) shared->values = std::make_shared<const std::vector<float>>(stored.read());
    return shared->values;
  };
}

}  // namespace

TransformConfig::TransformConfig(const Config& transform_config) {
  for (const auto& [name, scheme] : transform_config["config_groups"].members()) read_scheme(name, scheme);
}

void TransformConfig::read_scheme(const std::string& name, const Config& scheme) {
  schemes_.push_back(name);
  const std::string type = scheme["type"].text();
  std::array<std::vector<std::string>, 2> head_rules;  // of q, and of k
  for (const Config& apply : scheme["apply"].items()) {
    const std::string location = apply["location"].text();
    if (std::ranges::count(kLocations, location) == 0) apply["location"].refuse("nibble does not know that location");
    if (location.starts_with("weight_")) continue;
    if (type != "hadamard" && type != "random-hadamard" && type != "random-matrix") {
      scheme["type"].refuse("nibble runs only hadamard, random-hadamard and random-matrix transforms");
    }
    const bool inverse = apply["inverse"].flag_or(false);
    if (location == "q_attn" || location == "k_cache") {
      head_rules[location == "q_attn" ? 0 : 1].push_back(
          fmt::format("{} {} {}", apply["targets"].json(), apply["ignore"].json(), inverse));
      rotates_keys_ = true;
    } else {
      rules_.push_back({name, type, location, scheme["head_dim"].size_or(0), scheme["randomize"].flag_or(false),
                        inverse, TargetLists({apply["targets"]}), TargetLists({apply["ignore"]})});
    }
  }
  if (head_rules[0] != head_rules[1] || (!head_rules[0].empty() && type == "random-matrix")) {
    scheme["apply"].refuse("nibble runs q_attn and k_cache transforms only as a pair of equal Hadamard rotations");
  }
}

void TransformConfig::attach(const Module& module, ModuleClass kind, QuantMatrix& matrix) {
  for (Rule& rule : rules_) {
    if (!rule.targets.find(module.name(), kind) || rule.ignored.find(module.name(), kind)) continue;
    Axis& axis = rule.location == "input" ? matrix.cols : matrix.rows;
    const int64_t size = rule.size == 0 ? axis.count : rule.size;
    if (kind == ModuleClass::embedding || axis.rotation_size != 0 || axis.count % size != 0) {
      fail(
          "transform_config's '{}' cannot be applied to the {} of {}: nibble runs one rotation there, of a size that "
          "divides {}, and none on an embedding",
          rule.scheme, rule.location, module.name(), axis.count);
    }
    axis.rotation_size = static_cast<int>(size);
    rule.applied = true;
    rotated_modules_.insert(module.name());
    if (rule.type == "hadamard" && !rule.permuted && std::has_single_bit(static_cast<uint64_t>(size))) continue;
    DeferredFloats& values = rule.matrices[size];
    if (!values) values = find_matrix(rule, size, module.ledger());
    axis.rotation_matrix = values;
  }
}

// Modules that share a matrix store it once, under just one of them.
DeferredFloats TransformConfig::find_matrix(const Rule& rule, int64_t size, Ledger& ledger) {
  const bool hadamard = rule.type != "random-matrix";
  const auto find = [&](std::string_view part, const std::vector<int64_t>& shape) -> const Tensor* {
    for (const std::string_view location : kLocations) {
      // A random matrix is stored already inverted where that is due, so it belongs to one location.
      if (!hadamard && location != rule.location) continue;
      const std::string ending = tensor_ending(rule.scheme, location, part);
      for (const Tensor& tensor : ledger.store().tensors()) {
        if (tensor.shape == shape && tensor.name.ends_with(ending)) return ledger.take(tensor.name);
      }
    }
    fail("transform_config's '{}' needs a tensor *{} of size {}, and none is stored under such a name", rule.scheme,
         tensor_ending(rule.scheme, rule.location, part), size);
  };
  return read_once({.matrix = find("weight", {size, size}),
                    .permutation = hadamard && rule.permuted ? find("perm", {size}) : nullptr,
                    .transposed = hadamard && rule.inverse,
                    .normalized = hadamard});
}

void TransformConfig::require_all_applied() const {
  for (const Rule& rule : rules_) {
    if (rule.applied) continue;
    fail(
        "transform_config's '{}' must rotate the {} of some modules at run time, but its targets match none. Write "
        "them in the names that the files use",
        rule.scheme, rule.location);
  }
}

bool TransformConfig::owns(std::string_view tensor) const {
  const auto belongs = [&](const std::string& scheme, std::string_view location, std::string_view part) {
    const std::string ending = tensor_ending(scheme, location, part);
    const bool runs = location == "input" || location == "output";
    return tensor.ends_with(ending) &&
           (!runs || rotated_modules_.contains(tensor.substr(0, tensor.size() - ending.size())));
  };
  return std::ranges::any_of(schemes_, [&](const std::string& scheme) {
    return std::ranges::any_of(kLocations, [&](std::string_view location) {
      return belongs(scheme, location, "weight") || belongs(scheme, location, "perm");
    });
  });
}

}  // namespace nibble
