#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "models/model_spec.h"
#include "models/rope.h"

namespace nibble {

inline constexpr int kMaxLayers = 1024;
inline constexpr int kMaxHeads = 4096;
inline constexpr int kMaxExpertsInAllLayers = 1 << 17;

inline constexpr std::string_view kFullAttention = "full_attention";
inline constexpr std::string_view kSlidingAttention = "sliding_attention";
inline constexpr std::string_view kChunkedAttention = "chunked_attention";

// A size of 0 is taken from the config's usual key.
struct AttentionOptions {
  std::string layer_type{kFullAttention};
  int q_heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int inputs = 0;
  bool head_norms = false;  // q_norm and k_norm
  bool qkv_bias = false;
  bool output_bias = false;
  bool fused = false;  // usually stored as one qkv_proj
  KvSource kv_source = KvSource::projected;
  OutputGate gate = OutputGate::none;
  std::optional<Config> rope;  // in place of the layer type's parameters
  bool rotates = true;
  std::string module = "self_attn";
  std::string gate_name = "g_proj";
};

struct ExpertOptions {
  std::vector<std::string> modules;  // where the experts may be
  int width = 0;
  // How tensors that stack all the experts are laid out.
  bool inputs_first = false;
  bool interleaved = false;  // gate and up rows alternate
  bool bias = false;
  int inputs = 0;  // if other than the hidden size
};

// The names of the matrices of MLPs and experts. Ungated ones have no gate.
struct MlpNames {
  std::string gate = "gate_proj";
  std::string up = "up_proj";
  std::string gate_and_up = "gate_up_proj";
  std::string down = "down_proj";
};

// Refuses a size above one of nibble's limits.
int size_up_to(const Config& value, int limit);

// These add weights, by their whole names, to a spec that has been built.
MatrixId add_matrix(ModelSpec& spec, const std::string& name, int64_t rows, int64_t cols, bool beside_stack = false);
// Of the same kind as its final norm.
NormSpec add_norm(ModelSpec& spec, const std::string& module, int64_t size);
// Changes how the names of its weights begin.
void rename_weights(ModelSpec& spec, std::string_view from, std::string_view to);

// The parts that families share.
class SpecBuilder {
 public:
  // Starts with a decoder's embedding and final norm. `norm_offset` is 1 where norms multiply by 1 + weight.
  explicit SpecBuilder(Config config, float norm_offset = 0);
  // Starts with no weights.
  SpecBuilder(Config config, std::string layers_name);

  ModelSpec& spec() { return spec_; }
  ModelSpec finish() { return std::move(spec_); }
  int layers() const { return layers_; }
  Activation activation() const;
  void name_mlps(MlpNames names) { mlp_names_ = std::move(names); }
  void scale_logits(float factor) { spec_.vectors[spec_.decoder.final_norm->weight].factor *= factor; }

  // From here on, names are relative to the next layer.
  void add_layer();
  // The norms are the names of their modules, or empty for none.
  BlockSpec& add_block(std::string_view input_norm, Body body, std::string_view output_norm = "");

  // The next layer's entry in a list that has one for each layer; nothing if there is no list.
  Config layer_entry(const Config& list) const;
  // From layer_types, or else sliding if `slides_by_default`.
  std::string layer_type(bool slides_by_default) const;
  // Likewise, in a model whose other layers have full attention.
  bool layer_is_recurrent(bool by_default) const;

  MatrixId matrix(std::string_view name, int64_t rows, int64_t cols, ModuleClass kind = ModuleClass::linear);
  VectorId vector(const std::vector<std::string_view>& names, int64_t size, float factor = 1);
  NormSpec norm(std::string_view module, int size = 0);
  NormSpec plain_norm(std::string_view module, int size);  // whatever the family's offset
  NormSpec weightless_norm() const { return {kAbsent, epsilon_}; }

  AttentionSpec attention(const AttentionOptions& options);
  void norm_across_heads(AttentionSpec& attention);
  AttentionMath attention_math(const AttentionOptions& options) const;
  // RoPE for `dims` dimensions. It may extend the model's context.
  Rope rope(const Config& parameters, int dims);
  // gate_up_proj may hold both gate and up.
  MlpSpec mlp(const std::vector<std::string_view>& modules, int64_t width, bool bias = false);
  // Takes the number of experts, and of those chosen, from the config.
  MoeSpec moe(const std::vector<std::string_view>& routers, ModuleClass router_class, const ExpertOptions& options);
  // As in DeepSeek V3: sigmoid scores, ranked with a bias that has one of these names, and perhaps by group.
  void route_by_sigmoid(MoeSpec& moe, const std::vector<std::string_view>& biases);

  void set_aside(std::string_view prefix, std::string reason);
  std::string name_of(std::string_view name) const;

 private:
  MatrixId add_matrix(std::string role, int64_t rows, int64_t cols, std::vector<Place> places, bool bias);
  Mask mask_of(const std::string& layer_type) const;
  MlpSpec experts(int count, const ExpertOptions& options);

  Config config_;
  Config overrides_;  // this layer's entry in per_layer_config
  ModelSpec spec_;
  int layers_;
  int layer_ = kAbsent;
  int64_t short_context_ = Config::kMaxSize;  // the longest for which no layer changes its frequencies
  MlpNames mlp_names_;
  float epsilon_;
  float norm_offset_ = 0;
};

}  // namespace nibble
