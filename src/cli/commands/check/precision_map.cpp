#include "cli/commands/check/precision_map.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "quant/sources/rounded_source.h"

namespace nibble {
namespace {

// Keys in the order that they first came, each with its values.
template <class Key, class Value>
class Grouping {
 public:
  using Entry = std::pair<Key, std::vector<Value>>;

  void add(const Key& key, Value value) {
    auto group = std::ranges::find(groups_, key, &Entry::first);
    if (group == groups_.end()) group = groups_.insert(group, {key, {}});
    group->second.push_back(std::move(value));
  }

  const std::vector<Entry>& groups() const { return groups_; }

 private:
  std::vector<Entry> groups_;
};

std::string describe_copies(const LoadPlan& plan, MatrixId id) {
  std::set<std::string> forms;
  for (int expert = 0; const QuantMatrix& matrix : plan.binding->matrices[id]) {
    if (const std::optional<CodeKind> codes = plan.codes_at_load(id, expert++); codes && matrix.codes) {
      forms.insert(fmt::format("{} at load, from {}", describe(rounded_encoding(1, matrix.cols.count, *codes, 1)),
                               matrix.describe()));
      continue;
    }
    forms.insert(!matrix.codes ? "unreadable"
                               : matrix.describe() +
                                     (matrix.rows.rotation_size + matrix.cols.rotation_size != 0 ? " rotated" : ""));
  }
  return fmt::format("{}", fmt::join(forms, " + "));
}

// "1-30", "0, 4, 8", or "50 layers" when the runs are too many to read.
std::string describe_layers(const std::vector<int>& layers, bool with_noun) {
  constexpr size_t kMaxRuns = 6;
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < layers.size(); first = ++last) {
    while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) ++last;
    runs.push_back(first == last ? fmt::format("{}", layers[first])
                                 : fmt::format("{}-{}", layers[first], layers[last]));
  }
  if (runs.size() > kMaxRuns) return fmt::format("{} layers", layers.size());
  return fmt::format("{}{}", !with_noun ? "" : layers.size() == 1 ? "layer " : "layers ", fmt::join(runs, ", "));
}

std::string describe_role(const LoadPlan& plan, const std::vector<MatrixId>& ids) {
  const ModelSpec& spec = *plan.spec;
  Grouping<std::string, int> layers_by_form;
  for (const MatrixId id : ids) layers_by_form.add(describe_copies(plan, id), spec.matrices[id].layer);
  const auto& groups = layers_by_form.groups();
  if (ids.front() == spec.decoder.head && plan.binding->head_is_embedding) {
    return groups.front().first + ", tied to embed_tokens";
  }
  if (groups.size() == 1 && (ids.size() == spec.decoder.layers.size() || groups.front().second.front() == kAbsent)) {
    return groups.front().first;
  }
  std::vector<std::string> parts;
  parts.reserve(groups.size());
  for (const auto& [form, layers] : groups) {
    parts.push_back(fmt::format("{} {}", describe_layers(layers, parts.empty()), form));
  }
  return fmt::format("{}", fmt::join(parts, "; "));
}

// The part of a layer that a matrix belongs to. Only matrices of one part share a line.
std::string part_of(const MatrixSpec& matrix) {
  const size_t dot = matrix.role.find('.');
  if (dot != std::string::npos) return matrix.role.substr(0, dot);
  if (matrix.layer == kAbsent) return "ends";
  return (matrix.role.size() == 6 && matrix.role.ends_with("_proj")) || matrix.role == "gate_proj" ? "attention"
                                                                                                   : matrix.role;
}

void add_absences(const ModelSpec& spec, std::vector<PrecisionLine>& lines) {
  for (const auto& [source, matrices] :
       {std::pair(KvSource::v_from_k, "v_proj"), std::pair(KvSource::other_layer, "k_proj, v_proj")}) {
    const auto count = std::ranges::count(spec.decoder.bodies<AttentionSpec>(), source,
                                          [](const AttentionSpec* body) { return body->math.kv_source; });
    if (count != 0) {
      lines.push_back({matrices, "absent by design in " + counted(count, "layer")});
    }
  }
}

}  // namespace

std::vector<PrecisionLine> precision_map(const LoadPlan& plan) {
  const ModelSpec& spec = *plan.spec;
  Grouping<std::string, MatrixId> ids_by_role;
  for (MatrixId id = 0; id < std::ssize(spec.matrices); ++id) ids_by_role.add(spec.matrices[id].role, id);
  Grouping<std::pair<std::string, std::string>, std::string> roles_by_look;
  for (const auto& [role, ids] : ids_by_role.groups()) {
    roles_by_look.add({part_of(spec.matrices[ids.front()]), describe_role(plan, ids)}, role);
  }
  std::vector<PrecisionLine> lines;
  for (const auto& [look, roles] : roles_by_look.groups()) {
    const auto in_part =
        std::ranges::count(roles_by_look.groups(), look.first, [](const auto& group) { return group.first.first; });
    const bool whole_part = in_part == 1 && look.first != "ends";
    lines.push_back({whole_part ? look.first : fmt::format("{}", fmt::join(roles, ", ")), look.second});
  }
  add_absences(spec, lines);
  return lines;
}

Json matrix_precisions(const LoadPlan& plan) {
  Json list = Json::array();
  for (MatrixId id = 0; id < std::ssize(plan.spec->matrices); ++id) {
    const MatrixSpec& matrix = plan.spec->matrices[id];
    if (plan.binding->matrices[id].empty()) continue;
    const std::optional<CodeKind> at_load = plan.codes_at_load(id);
    const int stored_bits = plan.binding->matrices[id].front().codes.bits;
    const bool tied = id == plan.spec->decoder.head && plan.binding->head_is_embedding;
    list.push_back({{"layer", matrix.layer == kAbsent ? Json() : Json(matrix.layer)},
                    {"role", matrix.role},
                    {"precision", describe_copies(plan, id)},
                    {"bits", at_load ? code_bits(*at_load) : stored_bits},
                    {"parameters", tied ? 0 : matrix.rows * matrix.cols * matrix.copies}});
  }
  return list;
}

}  // namespace nibble
