#include "models/recurrent.h"

#include <fmt/core.h>

namespace nibble {
namespace {

RecurrentMath read_math(Recurrence kind, const MambaKeys& keys) {
  const RecurrentMath math{.kind = kind,
                           .key_heads = keys.groups.size(),
                           .value_heads = size_up_to(keys.heads, kMaxHeads),
                           .key_dim = size_up_to(keys.state_size, kMaxStateKeyDim),
                           .value_dim = size_up_to(keys.head_dim, kMaxStateValueDim),
                           .taps = size_up_to(keys.taps, kMaxTaps)};
  if (math.value_dim % 2 != 0) keys.head_dim.refuse("nibble implements only even sizes");
  if (math.value_heads % math.key_heads != 0) {
    keys.groups.refuse(fmt::format("it must divide the {} heads", math.value_heads));
  }
  return math;
}

// What both kinds store under the same names.
RecurrentSpec start(SpecBuilder& builder, const std::string& at, const RecurrentMath& math) {
  RecurrentSpec spec{.math = math,
                     .filters = builder.vector({at + "conv1d.weight"}, int64_t{math.channels()} * math.taps),
                     .log_rates = builder.vector({at + "A_log"}, math.value_heads),
                     .step_bias = builder.vector({at + "dt_bias"}, math.value_heads),
                     .norm = builder.plain_norm(at + "norm", math.delta() ? math.value_dim : math.value_width()),
                     .output = builder.matrix(at + "out_proj", builder.spec().decoder.hidden, math.value_width())};
  builder.spec().vectors[spec.filters].filters = true;
  return spec;
}

}  // namespace

RecurrentSpec gated_delta_net(SpecBuilder& builder, const Config& config, bool by_key_head) {
  RecurrentMath math = read_math(Recurrence::delta_rule, {.heads = config["linear_num_value_heads"],
                                                          .head_dim = config["linear_value_head_dim"],
                                                          .groups = config["linear_num_key_heads"],
                                                          .state_size = config["linear_key_head_dim"],
                                                          .taps = config["linear_conv_kernel_dim"]});
  const std::string gate = config["output_gate_type"].text_or("silu");
  if (gate != "silu" && gate != "swish" && gate != "sigmoid") {
    config["output_gate_type"].refuse("nibble implements only silu and sigmoid");
  }
  if (builder.activation() != Activation::silu) config["hidden_act"].refuse("nibble's delta nets have only silu");
  math.sigmoid_gate = gate == "sigmoid";
  math.by_key_head = by_key_head;
  const auto input = [&](std::string_view name, int rows) {
    return builder.matrix(fmt::format("linear_attn.in_proj_{}", name), rows, builder.spec().decoder.hidden);
  };
  RecurrentSpec spec = start(builder, "linear_attn.", math);
  if (by_key_head) {
    spec.q = {input("qkvz", math.projected_width())};
    spec.b = {input("ba", math.gates_width())};
    return spec;
  }
  spec.q = {input("qkv", math.channels())};
  spec.k = {spec.q.matrix, math.key_width()};
  spec.v = {spec.q.matrix, int64_t{2} * math.key_width()};
  spec.z = {input("z", math.value_width())};
  spec.b = {input("b", math.value_heads)};
  spec.a = {input("a", math.value_heads)};
  return spec;
}

RecurrentSpec mamba2(SpecBuilder& builder, const std::string& module, const MambaKeys& keys) {
  RecurrentMath math = read_math(Recurrence::mamba2, keys);
  if (const std::vector<Config> limits = keys.step_limits.items(); !limits.empty()) {
    if (limits.size() != 2) keys.step_limits.refuse("it must be a lower and an upper limit");
    math.min_step = static_cast<float>(limits[0].number_or(0));
    // transformers writes infinity as an object.
    if (limits[1].is_number()) math.max_step = static_cast<float>(limits[1].positive());
  }
  const std::string at = module + ".";
  RecurrentSpec spec = start(builder, at, math);
  const MatrixId all =
      builder.matrix(at + "in_proj", math.projected_width() + math.value_heads, builder.spec().decoder.hidden);
  spec.z = {all, 0};
  spec.v = {all, math.value_width()};
  spec.k = {all, spec.v.first + math.value_width()};
  spec.q = {all, spec.k.first + math.key_width()};
  spec.a = {all, math.projected_width()};
  spec.skips = builder.vector({at + "D"}, math.value_heads);
  if (keys.filter_bias) spec.filter_bias = builder.vector({at + "conv1d.bias"}, math.channels());
  return spec;
}

}  // namespace nibble
