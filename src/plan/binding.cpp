#include "plan/binding.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "formats/format.h"
#include "plan/tensor_names.h"

namespace nibble {
namespace {

std::string numbered(std::string name, int expert) {
  if (const size_t mark = name.rfind('#'); mark != std::string::npos) name.replace(mark, 1, std::to_string(expert));
  return name;
}

class Binder {
 public:
  Binder(const ModelSpec& spec, const TensorStore& store, Format& format, Findings& findings)
      : spec_(spec), format_(format), findings_(findings), ledger_(store), prefix_(find_decoder_prefix(store, spec)) {}

  Binding bind(bool fp8_cache) {
    binding_.matrices.resize(spec_.matrices.size());
    binding_.origins.resize(spec_.matrices.size());
    bind_ends();
    for (MatrixId id = 0; id < std::ssize(spec_.matrices); ++id) {
      if (id != spec_.decoder.embedding && id != spec_.decoder.head) bind_matrix(id, modules_of(spec_.matrices[id]));
    }
    for (const Tensor& tensor : ledger_.store().tensors()) {
      binding_.uses.push_back(ledger_.used(tensor) ? TensorUse::matrix : TensorUse::vector);
    }
    for (const VectorSpec& vector : spec_.vectors) {
      Plane& plane = binding_.vectors.emplace_back();
      attempt([&] { plane = read_vector(vector); });
      binding_.parameters += vector.size;
    }
    binding_.kv_scales.resize(spec_.decoder.layers.size());
    if (fp8_cache) bind_kv_scales();
    account_for_the_missing();
    for (const Tensor& tensor : ledger_.store().tensors()) {
      binding_.taken.push_back(ledger_.used(tensor));
      if (ledger_.used(tensor)) binding_.stored_bytes += std::ssize(tensor.bytes);
    }
    if (spec_.shares_files) return std::move(binding_);
    if (findings_.ok()) findings_.attempt([&] { format_.finish(); });
    account_for_the_rest();
    account_for_absentees();
    return std::move(binding_);
  }

 private:
  template <class Action>
  void attempt(const Action& action) {
    findings_.attempt([&] {
      try {
        action();
      } catch (const MissingTensor& missing) {
        missing_.push_back(missing);
      }
    });
  }

  // A head sits beside the decoder, or beside any module that wraps it.
  std::vector<Place> modules_of(const MatrixSpec& matrix) const {
    std::vector<Place> places = matrix.places;
    if (!matrix.beside_stack) {
      for (Place& place : places) place.module.insert(0, prefix_);
      return places;
    }
    const Place& bare = matrix.places.front();
    for (size_t dot = prefix_.find('.'); dot != std::string::npos; dot = prefix_.find('.', dot + 1)) {
      places.push_back({prefix_.substr(0, dot + 1) + bare.module, bare.shape});
    }
    if (prefix_.starts_with("language_model.")) std::swap(places[0], places[1]);
    return places;
  }

  Module module_at(const Place& place, int expert) {
    ModuleShape shape = place.shape;
    shape.expert = expert;
    return {ledger_, numbered(place.module, expert), shape};
  }

  bool any_exists(const std::vector<Place>& places) {
    return std::ranges::any_of(places, [&](const Place& place) { return module_at(place, 0).exists(); });
  }

  // A stored head is used even where the config ties it, as it may differ.
  void bind_ends() {
    std::vector<Place> tables = modules_of(spec_.matrices[spec_.decoder.embedding]);
    if (spec_.decoder.head == kAbsent) return bind_matrix(spec_.decoder.embedding, tables);
    const std::vector<Place> heads = modules_of(spec_.matrices[spec_.decoder.head]);
    const bool tied = spec_.head_may_be_tied && !(any_exists(heads) && any_exists(tables));
    if (tied) tables.insert(tables.end(), heads.begin(), heads.end());

    bind_matrix(spec_.decoder.embedding, tables);
    if (!tied) return bind_matrix(spec_.decoder.head, heads);
    binding_.origins[spec_.decoder.head] = {heads, {0}};
    QuantMatrix& head =
        binding_.matrices[spec_.decoder.head].emplace_back(binding_.matrices[spec_.decoder.embedding].front());
    findings_.attempt([&] { format_.add_transforms(module_at(heads.front(), 0), head); });
    binding_.head_is_embedding = !head.has_transforms();
  }

  void bind_matrix(MatrixId id, const std::vector<Place>& places) {
    const MatrixSpec& wanted = spec_.matrices[id];
    binding_.matrices[id].resize(wanted.copies);
    binding_.origins[id] = {places, std::vector<uint16_t>(wanted.copies)};
    binding_.parameters += wanted.rows * wanted.cols * wanted.copies;
    size_t usual = 0;  // where the last expert was
    for (int expert = 0; expert < wanted.copies; ++expert) {
      attempt([&] {
        for (size_t tried = 0; tried < places.size(); ++tried) {
          const size_t index = (usual + tried) % places.size();
          const Module module = module_at(places[index], expert);
          if (!module.exists()) continue;
          usual = index;
          binding_.origins[id].taken[expert] = static_cast<uint16_t>(index);
          binding_.matrices[id][expert] = read_matrix(wanted, places[index], module);
          return;
        }
        refuse_missing(module_at(places[usual], expert).name());
      });
    }
  }

  QuantMatrix read_matrix(const MatrixSpec& wanted, const Place& place, const Module& module) {
    try {
      const QuantMatrix matrix = format_.read(module, findings_.notes);
      if (wanted.needs_bias && !matrix.bias) refuse_missing(module.name() + ".bias");
      if (wanted.refuses_bias && matrix.bias) {
        fail("{} has a bias, which nibble does not implement there", module.name());
      }
      if (format_.halves_fused_experts() && place.row_step == 1 &&
          std::ranges::count(wanted.places, 2, &Place::row_step) != 0) {
        fail(
            "{} was exported by GPTQModel (meta.quantizer), which cuts this family's interleaved gate and up rows into "
            "halves, so that the model answers wrongly. Use an export from another quantizer",
            module.name());
      }
      if (module.kind() == ModuleClass::embedding && (matrix.bias || matrix.has_transforms())) {
        fail("{} is an embedding with a bias or input factors, which nibble does not implement", module.name());
      }
      return matrix.slice_rows({place.first_row, wanted.rows}, place.row_step);
    } catch (const Error&) {
      refused_modules_.insert(module.name());
      throw;
    }
  }

  Plane read_vector(const VectorSpec& vector) {
    for (const std::string& name : vector.names) {
      if (const Tensor* tensor = ledger_.take(prefix_ + name)) {
        const Grid grid = Grid::of(*tensor);
        if (!vector.integers) return (vector.filters ? grid.flattened() : grid).float_list(vector.size);
        if (!is_integer(grid.dtype()) || grid.rows != vector.size || grid.cols != 1) {
          grid.refuse(fmt::format("it must be a list of {} integers", vector.size));
        }
        return grid.numbers();
      }
    }
    refuse_missing(prefix_ + vector.names.front());
  }

  [[noreturn]] void refuse_missing(const std::string& name) {
    refused_modules_.insert(name);
    throw MissingTensor(name, fmt::format("a {} model with this config needs it", spec_.family));
  }

  const Tensor* take_kv_scale(const std::string& attention, char part) {
    for (const std::string& name :
         {fmt::format("{}_scale", part), fmt::format("{0}_proj.{0}_scale", part),
          fmt::format("{}_proj.output_scale", part), fmt::format("attn.{}_scale", part), std::string("kv_scale")}) {
      if (const Tensor* tensor = ledger_.take(fmt::format("{}{}.{}", prefix_, attention, name))) {
        findings_.attempt([&] { static_cast<void>(Grid::of(*tensor).float_list(tensor->elements())); });
        return tensor;
      }
    }
    return nullptr;
  }

  void bind_kv_scales() {
    for (const AttentionSpec* attention : spec_.decoder.bodies<AttentionSpec>()) {
      if (attention->math.kv_source == KvSource::other_layer) continue;
      const int layer = attention->cache_layer;
      KvScaleTensors& scales = binding_.kv_scales[layer];
      scales = {take_kv_scale(attention->module, 'k'), take_kv_scale(attention->module, 'v')};
      if (!format_.kv_scales_apply()) scales.key = nullptr;
      if (scales.key == nullptr || scales.value == nullptr) note_no_kv_scale(layer);
    }
    for (const LatentAttentionSpec* attention : spec_.decoder.bodies<LatentAttentionSpec>()) {
      const Tensor* scale = format_.kv_scales_apply() ? take_kv_scale(attention->module, 'k') : nullptr;
      binding_.kv_scales[attention->layer] = {scale, scale};
      if (scale == nullptr) note_no_kv_scale(attention->layer);
    }
  }

  void note_no_kv_scale(int layer) {
    findings_.notes.add(fmt::format("layer {} lacks a usable KV scale, so its FP8 cache runs at scale 1", layer));
  }

  // The tensors of a module that was refused are no further news.
  bool already_refused(std::string_view name) const {
    for (size_t end = name.size(); end != std::string_view::npos && end != 0; end = name.find_last_of("._", end - 1)) {
      if (refused_modules_.contains(name.substr(0, end))) return true;
    }
    return false;
  }

  std::string_view reason_to_set_aside(std::string_view name) const {
    const std::string_view reason = reason_never_needed(name, prefix_, spec_);
    return reason.empty() ? format_.reason_to_set_aside(name) : reason;
  }

  // Only an index can show that a tensor was lost. Otherwise it is as likely to be here under another name.
  void account_for_the_missing() {
    constexpr size_t kMaxSearches = 100;
    std::map<std::string, std::string> nearest;  // by the name without its numbers, as the findings are folded
    for (const MissingTensor& missing : missing_) {
      std::string cause;
      for (const char* ending : {"", ".weight", ".qweight", ".weight_packed"}) {
        if (cause.empty()) cause = ledger_.store().explain_absence(missing.name + ending);
      }
      if (cause.empty()) {
        std::string kind = missing.name;
        std::erase_if(kind, [](char letter) { return letter >= '0' && letter <= '9'; });
        const auto [entry, is_new] = nearest.try_emplace(std::move(kind));
        if (is_new && nearest.size() <= kMaxSearches) entry->second = nearest_stored(missing.name);
        cause =
            entry->second + "The export spells it otherwise or left it out, or config.json belongs to other weights";
      }
      findings_.problems.add(fmt::format("{}. {}", missing.what(), cause));
    }
  }

  // As a sentence. A tensor that nothing else accounts for comes first.
  std::string nearest_stored(std::string_view name) const {
    const std::span<const Tensor> tensors = ledger_.store().tensors();
    const Tensor* nearest = nullptr;
    std::pair<bool, size_t> least;
    for (const Tensor& tensor : tensors) {
      const std::pair rank(ledger_.used(tensor) || !reason_to_set_aside(tensor.name).empty(),
                           name_distance(tensor.name, name));
      if (nearest == nullptr || rank < least) std::tie(nearest, least) = std::pair(&tensor, rank);
    }
    return nearest == nullptr ? "" : fmt::format("The nearest stored name is {}. ", nearest->name);
  }

  // A group index or a bias is optional, so only the index file can show that one was lost.
  void account_for_absentees() {
    for (const auto& [name, file] : ledger_.store().absentees()) {
      const bool is_tied_head = binding_.head_is_embedding && name.ends_with("lm_head.weight");
      if (is_tied_head || !reason_to_set_aside(name).empty() || already_refused(name)) continue;
      findings_.problems.add(fmt::format("{} is missing. {}", name, ledger_.store().explain_absence(name)));
    }
  }

  void account_for_the_rest() {
    std::string advice = "Check that config.json belongs to these weights";
    if (!spec_.wrapper.empty()) {
      advice = fmt::format(
          "Either the '{}' wrapper adds it to its language model, which nibble does not implement, or "
          "config.json belongs to other weights",
          spec_.wrapper);
    }
    for (const Tensor& tensor : ledger_.store().tensors()) {
      if (ledger_.used(tensor)) continue;
      if (const std::string_view reason = reason_to_set_aside(tensor.name); !reason.empty()) {
        set_aside(tensor, reason);
        const bool of_format =
            reason_never_needed(tensor.name, prefix_, spec_).empty() || !reason_for_kv_cache(tensor.name).empty();
        binding_.uses[&tensor - ledger_.store().tensors().data()] = of_format ? TensorUse::format : TensorUse::unneeded;
      } else if (!already_refused(tensor.name)) {
        findings_.problems.add(
            fmt::format("{} ({}) is stored in {}, but a {} model with this config has no use for it, and ignoring it "
                        "could give wrong answers. {}",
                        tensor.name, tensor.form(), tensor.file, spec_.family, advice),
            std::string_view(tensor.name).substr(tensor.name.rfind('.') + 1));
      }
    }
  }

  void set_aside(const Tensor& tensor, std::string_view reason) {
    auto entry = std::ranges::find(binding_.set_aside, reason, &SetAside::reason);
    if (entry == binding_.set_aside.end()) {
      entry = binding_.set_aside.insert(entry, {std::string(reason), printable(tensor.name)});
    }
    ++entry->tensors;
    entry->bytes += std::ssize(tensor.bytes);
  }

  const ModelSpec& spec_;
  Format& format_;
  Findings& findings_;
  Ledger ledger_;
  std::string prefix_;
  std::set<std::string, std::less<>> refused_modules_;
  std::vector<MissingTensor> missing_;
  Binding binding_;
};

}  // namespace

std::string MatrixOrigin::module(size_t place, int expert) const { return numbered(places[place].module, expert); }

float read_kv_scale(const Tensor* scales) {
  if (scales == nullptr) return 1;
  const std::vector<float> values = scales->floats();
  for (const float value : values) {
    if (!std::isfinite(value) || value <= 0) {
      fail("{} holds {}, but a KV scale must be finite and above 0", scales->name, value);
    }
  }
  return std::ranges::max(values);
}

Binding bind_weights(const ModelSpec& spec, const TensorStore& store, Format& format, bool fp8_cache,
                     Findings& findings) {
  return Binder(spec, store, format, findings).bind(fp8_cache);
}

Binding imagine_weights(const ModelSpec& spec) {
  Binding binding{.head_is_embedding = spec.head_may_be_tied};
  for (const MatrixSpec& matrix : spec.matrices) {
    binding.matrices.emplace_back(
        matrix.copies,
        QuantMatrix{.rows = {matrix.rows}, .cols = {matrix.cols}, .codes = {.element = Element::bf16, .bits = 16}});
    binding.parameters += matrix.rows * matrix.cols * matrix.copies;
  }
  if (binding.head_is_embedding) binding.parameters -= int64_t{spec.vocab} * spec.decoder.hidden;
  binding.stored_bytes = 2 * binding.parameters;
  binding.vectors.resize(spec.vectors.size());
  binding.kv_scales.resize(spec.decoder.layers.size());
  return binding;
}

}  // namespace nibble
