#include "models/spec_builder.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "base/error.h"

namespace nibble {
namespace {

// Of a gate_up_proj.
ModuleShape half_of(int64_t width, int64_t hidden, int part) {
  return {.rows = 2 * width, .cols = hidden, .parts = 2, .part = part};
}

bool counts_experts(std::string_view key) {
  return key == "num_experts" || key == "num_local_experts" || key == "n_routed_experts";
}

// Pruning can leave a list with a count for each layer. The plan takes those from the routers.
int most_experts(const Config& counts, int limit) {
  int most = 0;
  for (const Config& count : counts.items()) {
    if (count && (!counts.is_list() || count.integer() != 0)) most = std::max(most, size_up_to(count, limit));
  }
  return most != 0 ? most : counts.size();
}

}  // namespace

int size_up_to(const Config& value, int limit) {
  if (value.size() > limit) value.refuse(fmt::format("nibble's limit is {}", limit));
  return value.size();
}

MatrixId add_matrix(ModelSpec& spec, const std::string& name, int64_t rows, int64_t cols, bool beside_stack) {
  spec.matrices.push_back(
      {.role = name, .rows = rows, .cols = cols, .places = {{name, {rows, cols}}}, .beside_stack = beside_stack});
  return static_cast<MatrixId>(spec.matrices.size()) - 1;
}

NormSpec add_norm(ModelSpec& spec, const std::string& module, int64_t size) {
  const NormSpec like = *spec.decoder.final_norm;
  spec.vectors.push_back({{module + ".weight"}, size, spec.vectors[like.weight].offset});
  return {static_cast<VectorId>(spec.vectors.size()) - 1, like.epsilon};
}

void rename_weights(ModelSpec& spec, std::string_view from, std::string_view to) {
  const auto rename = [&](std::string& name) {
    if (name.starts_with(from)) name.replace(0, from.size(), to);
  };
  for (MatrixSpec& matrix : spec.matrices) {
    for (Place& place : matrix.places) rename(place.module);
  }
  for (VectorSpec& vector : spec.vectors) std::ranges::for_each(vector.names, rename);
}

SpecBuilder::SpecBuilder(Config config, std::string layers_name)
    : config_(std::move(config)),
      layers_(size_up_to(config_["num_hidden_layers"], kMaxLayers)),
      epsilon_(static_cast<float>(config_["rms_norm_eps"].positive_or(1e-6))) {
  spec_.layers_name = std::move(layers_name);
  spec_.decoder.hidden = config_["hidden_size"].size();
  spec_.vocab = config_["vocab_size"].size();
  spec_.max_context = spec_.default_context = config_["max_position_embeddings"].size();
}

SpecBuilder::SpecBuilder(Config config, float norm_offset) : SpecBuilder(std::move(config), "layers.") {
  norm_offset_ = norm_offset;
  spec_.head_may_be_tied = config_["tie_word_embeddings"].flag_or(false);
  spec_.decoder.embedding = matrix("embed_tokens", spec_.vocab, spec_.decoder.hidden, ModuleClass::embedding);
  spec_.decoder.final_norm = norm("norm");
}

Activation SpecBuilder::activation() const {
  const Config value = config_.any_of({"hidden_activation", "hidden_act"});
  const std::string name = value.text_or("silu");
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new" || name == "gelu_fast") return Activation::gelu_tanh;
  value.refuse("nibble implements only silu and gelu_pytorch_tanh");
}

void SpecBuilder::add_layer() {
  ++layer_;
  spec_.decoder.layers.emplace_back();
  overrides_ = {};
  // The keys of per_layer_config are layer numbers, padded with zeros.
  for (const auto& [number, overrides] : config_["per_layer_config"].members()) {
    if (std::strtol(number.c_str(), nullptr, 10) == layer_) overrides_ = overrides;
  }
  for (const auto& [key, value] : overrides_.members()) {
    if (key == "head_dim" || key == "num_attention_heads" || key == "num_key_value_heads" || counts_experts(key)) {
      continue;
    }
    if (value.json() != (key == "skip" ? "[]" : config_[key].json())) {
      value.refuse("nibble lets layers differ there only in their heads and their number of experts");
    }
  }
}

BlockSpec& SpecBuilder::add_block(std::string_view input_norm, Body body, std::string_view output_norm) {
  BlockSpec& block = spec_.decoder.layers.back().emplace_back(BlockSpec{.body = std::move(body)});
  if (!input_norm.empty()) block.norm = norm(input_norm);
  if (!output_norm.empty()) block.output_norm = norm(output_norm);
  return block;
}

Config SpecBuilder::layer_entry(const Config& list) const {
  const std::vector<Config> entries = list.items();
  if (entries.empty()) return {};
  if (std::ssize(entries) < layers_) {
    list.refuse(fmt::format("it must have an entry for each of the {} layers", layers_));
  }
  return entries[layer_];
}

std::string SpecBuilder::layer_type(bool slides_by_default) const {
  const Config entry = layer_entry(config_["layer_types"]);
  std::string type = entry.text_or(slides_by_default ? kSlidingAttention : kFullAttention);
  if (type != kFullAttention && type != kSlidingAttention && type != kChunkedAttention) {
    entry.refuse("nibble implements only full, sliding and chunked attention");
  }
  return type;
}

bool SpecBuilder::layer_is_recurrent(bool by_default) const {
  const Config entry = layer_entry(config_.any_of({"layer_types", "layers_block_type"}));
  if (!entry) return by_default;
  if (entry.text() == "linear_attention" || entry.text() == "mamba") return true;
  if (entry.text() == kFullAttention || entry.text() == "attention") return false;
  entry.refuse("this family has only linear_attention and full_attention");
}

std::string SpecBuilder::name_of(std::string_view name) const {
  return layer_ == kAbsent ? std::string(name) : fmt::format("{}{}.{}", spec_.layers_name, layer_, name);
}

MatrixId SpecBuilder::add_matrix(std::string role, int64_t rows, int64_t cols, std::vector<Place> places, bool bias) {
  if (std::max(rows, cols) > Config::kMaxSize) {
    fail("config.json makes {} {} by {}, and nibble's limit is {}", role, rows, cols, Config::kMaxSize);
  }
  for (Place& place : places) place.module = name_of(place.module);
  spec_.matrices.push_back({.layer = layer_,
                            .role = std::move(role),
                            .rows = rows,
                            .cols = cols,
                            .places = std::move(places),
                            .needs_bias = bias});
  return static_cast<MatrixId>(spec_.matrices.size()) - 1;
}

MatrixId SpecBuilder::matrix(std::string_view name, int64_t rows, int64_t cols, ModuleClass kind) {
  return add_matrix(std::string(name), rows, cols, {{std::string(name), {rows, cols, kind}}}, false);
}

VectorId SpecBuilder::vector(const std::vector<std::string_view>& names, int64_t size, float factor) {
  VectorSpec& added = spec_.vectors.emplace_back(VectorSpec{.size = size, .factor = factor});
  for (const std::string_view name : names) added.names.push_back(name_of(name));
  return static_cast<VectorId>(spec_.vectors.size()) - 1;
}

NormSpec SpecBuilder::norm(std::string_view module, int size) {
  const VectorId weight = vector({fmt::format("{}.weight", module)}, size == 0 ? spec_.decoder.hidden : size);
  spec_.vectors.back().offset = norm_offset_;
  return {weight, epsilon_};
}

NormSpec SpecBuilder::plain_norm(std::string_view module, int size) {
  return {vector({fmt::format("{}.weight", module)}, size), epsilon_};
}

Mask SpecBuilder::mask_of(const std::string& layer_type) const {
  if (layer_type == kSlidingAttention) return {MaskKind::sliding, config_["sliding_window"].size()};
  if (layer_type == kChunkedAttention) return {MaskKind::chunked, config_["attention_chunk_size"].size()};
  return {};
}

AttentionMath SpecBuilder::attention_math(const AttentionOptions& options) const {
  AttentionMath math{.mask = mask_of(options.layer_type), .kv_source = options.kv_source, .gate = options.gate};
  const auto key = [&](std::string_view name) { return overrides_[name] ? overrides_[name] : config_[name]; };
  math.q_heads = options.q_heads != 0 ? options.q_heads : key("num_attention_heads").size();
  math.kv_heads = options.kv_heads != 0 ? options.kv_heads : key("num_key_value_heads").size_or(math.q_heads);
  math.head_dim =
      options.head_dim != 0 ? options.head_dim : key("head_dim").size_or(spec_.decoder.hidden / math.q_heads);
  if (math.q_heads > kMaxHeads || math.q_heads % math.kv_heads != 0) {
    fail(
        "config.json gives layer {} {} query heads (num_attention_heads) and {} KV heads (num_key_value_heads). The "
        "first must be a multiple of the second, and at most {}",
        layer_, math.q_heads, math.kv_heads, kMaxHeads);
  }
  if (math.head_dim < 2 || math.head_dim > kMaxHeadDim || math.head_dim % 2 != 0) {
    fail("config.json gives layer {} a head_dim of {}. It must be even, and from 2 to {}", layer_, math.head_dim,
         kMaxHeadDim);
  }
  math.score_scale = 1 / std::sqrt(static_cast<float>(math.head_dim));
  return math;
}

Rope SpecBuilder::rope(const Config& parameters, int dims) {
  Rope rope = read_rope(parameters, config_, dims);
  spec_.max_context = std::max(spec_.max_context, rope.reach);
  // Long-context frequencies change every answer, so they are used only when asked for.
  if (rope.table.long_after != 0) short_context_ = std::min(short_context_, rope.table.long_after);
  spec_.default_context = std::min(short_context_, spec_.max_context);
  return rope;
}

AttentionSpec SpecBuilder::attention(const AttentionOptions& options) {
  AttentionSpec attention{.module = name_of(options.module), .math = attention_math(options), .cache_layer = layer_};
  AttentionMath& math = attention.math;
  if (options.rotates) {
    Rope own = rope(options.rope.value_or(rope_parameters(config_, options.layer_type)), math.head_dim);
    math.rotary = own.rotary;
    attention.rope = std::move(own.table);
  }

  const std::string at = options.module + ".";
  const int64_t hidden = spec_.decoder.hidden;
  const int64_t inputs = options.inputs != 0 ? options.inputs : hidden;
  int64_t fused_row = 0;
  int fused_part = 0;
  const auto projection = [&](const std::string& name, int64_t rows, bool bias) {
    if (rows == 0) return kAbsent;
    std::vector<Place> places = {{at + name, {rows, inputs}}};
    if (math.kv_source == KvSource::projected && math.gate != OutputGate::after_query && fused_part < 3) {
      const int64_t fused_rows = math.projected_width() - math.gate_width();
      const ModuleShape shape{.rows = fused_rows, .cols = inputs, .parts = 3, .part = fused_part++};
      places.insert(options.fused ? places.begin() : places.end(), {at + "qkv_proj", shape, fused_row});
    }
    fused_row += rows;
    return add_matrix(name, rows, inputs, std::move(places), bias);
  };
  attention.q = projection("q_proj", math.q_width(), options.qkv_bias);
  attention.k = projection("k_proj", math.k_width(), options.qkv_bias);
  attention.v = projection("v_proj", math.v_width(), options.qkv_bias);
  attention.gate = projection(options.gate_name, math.gate_width(), false);
  attention.output = add_matrix("o_proj", hidden, math.output_width(), {{at + "o_proj", {hidden, math.output_width()}}},
                                options.output_bias);
  if (options.head_norms) {
    attention.q_norm = norm(at + "q_norm", math.head_dim);
    if (attention.k != kAbsent) attention.k_norm = norm(at + "k_norm", math.head_dim);
  }
  return attention;
}

void SpecBuilder::norm_across_heads(AttentionSpec& attention) {
  attention.q_norm = norm("self_attn.q_norm", attention.math.q_width());
  attention.k_norm = norm("self_attn.k_norm", attention.math.k_width());
  attention.norms_span_heads = true;
}

MlpSpec SpecBuilder::mlp(const std::vector<std::string_view>& modules, int64_t width, bool bias) {
  const int64_t hidden = spec_.decoder.hidden;
  const MlpNames& names = mlp_names_;
  std::vector<Place> gate;
  std::vector<Place> up;
  std::vector<Place> down;
  for (const std::string_view module : modules) {
    const std::string at = fmt::format("{}.", module);
    const std::string fused = at + names.gate_and_up;
    gate.insert(gate.end(), {{at + names.gate, {width, hidden}}, {fused, half_of(width, hidden, 0)}});
    up.insert(up.end(), {{at + names.up, {width, hidden}}, {fused, half_of(width, hidden, 1), width}});
    down.push_back({at + names.down, {hidden, width}});
  }
  const std::string role = modules.front().find("shared") != std::string_view::npos ? "shared_expert." : "mlp.";
  return {names.gate.empty() ? kAbsent : add_matrix(role + "gate_proj", width, hidden, std::move(gate), bias),
          add_matrix(role + "up_proj", width, hidden, std::move(up), bias),
          add_matrix(role + "down_proj", hidden, width, std::move(down), bias), activation()};
}

MlpSpec SpecBuilder::experts(int count, const ExpertOptions& options) {
  const MlpNames& names = mlp_names_;
  const int64_t hidden = options.inputs != 0 ? options.inputs : spec_.decoder.hidden;
  const int64_t width = options.width;
  // `fused` is where it lies in a module that holds both gate and up, or is alone.
  const auto projection = [&](const std::string& name, const std::string& numbered, const ModuleShape& shape,
                              const Place& fused) {
    std::vector<Place> forms = {{name, shape}};
    if (fused.module != name) forms.push_back(fused);
    std::vector<Place> places;
    for (const std::string& at : options.modules) {
      for (const Place& form : forms) {
        // A module for each expert, a list of modules for each projection, or last a stack.
        for (const char* pattern : {"{}.#.{}", "{}.{}s.#", "{}.{}.#", "{}.{}"}) {
          places.emplace_back(form).module = fmt::format(fmt::runtime(pattern), at, form.module);
        }
        places.back().shape.experts = count;
        places.back().shape.inputs_first = options.inputs_first;
      }
      places.push_back({fmt::format("{}.#.{}", at, numbered), shape});
    }
    const MatrixId id = add_matrix("experts." + name, shape.rows, shape.cols, std::move(places), options.bias);
    spec_.matrices[id].copies = count;
    return id;
  };
  const int64_t step = options.interleaved ? 2 : 1;
  const Place fused_gate{names.gate_and_up, half_of(width, hidden, 0), 0, step};
  const Place fused_up{names.gate_and_up, half_of(width, hidden, 1), options.interleaved ? 1 : width, step};
  return {names.gate.empty() ? kAbsent : projection(names.gate, "w1", {width, hidden}, fused_gate),
          projection(names.up, "w3", {width, hidden}, fused_up),
          projection(names.down, "w2", {hidden, width}, {names.down, {hidden, width}}), activation()};
}

MoeSpec SpecBuilder::moe(const std::vector<std::string_view>& routers, ModuleClass router_class,
                         const ExpertOptions& options) {
  MoeSpec moe;
  moe.math.experts = most_experts(config_.any_of({"num_experts", "num_local_experts", "n_routed_experts"}),
                                  std::min(kMaxExperts, kMaxExpertsInAllLayers / layers_));
  moe.math.top_k = size_up_to(config_.any_of({"num_experts_per_tok", "top_k_experts", "experts_per_token"}),
                              std::min(moe.math.experts, kMaxTopK));
  std::vector<Place> places;
  for (const std::string_view name : routers) {
    places.push_back({std::string(name), {moe.math.experts, spec_.decoder.hidden, router_class}});
    // Exporters wrap a bare router in a Linear, to be able to quantize it.
    places.push_back({fmt::format("{}.linear", name), {moe.math.experts, spec_.decoder.hidden}});
  }
  moe.router = add_matrix("router", moe.math.experts, spec_.decoder.hidden, std::move(places), options.bias);
  moe.experts = experts(moe.math.experts, options);
  return moe;
}

void SpecBuilder::route_by_sigmoid(MoeSpec& moe, const std::vector<std::string_view>& biases) {
  RouterMath& math = moe.math;
  if (config_["scoring_func"].text_or("sigmoid") != "sigmoid") {
    config_["scoring_func"].refuse("nibble implements only sigmoid for this family");
  }
  moe.selection_bias = vector(biases, math.experts);
  math.score = RouterScore::sigmoid;
  math.renormalize = config_["norm_topk_prob"].flag_or(true);
  math.scale = static_cast<float>(config_["routed_scaling_factor"].number_or(1));
  const Config groups = config_["n_group"];
  if (config_["topk_group"].size_or(1) >= groups.size_or(1)) return;
  math.groups = size_up_to(groups, kMaxExpertGroups);
  math.top_groups = config_["topk_group"].size_or(1);
  if (!math.groups_are_sound()) {
    groups.refuse(
        fmt::format("the {} experts must make equal groups of two or more, and topk_group groups must hold {}",
                    math.experts, math.top_k));
  }
}

void SpecBuilder::set_aside(std::string_view prefix, std::string reason) {
  spec_.unneeded.push_back({name_of(prefix), std::move(reason)});
}

}  // namespace nibble
