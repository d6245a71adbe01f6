#include "export/rewrite.h"

#include <algorithm>
#include <unordered_map>

#include "base/log/log.h"
#include "checkpoint/text_config.h"

namespace nibble {
namespace {

// A module has at most so many tensors, each with an entry of at most so many bytes beside its name.
constexpr int64_t kModuleTensors = 6;
constexpr int64_t kEntryBytes = 128;

int64_t header_bytes(const LoadPlan& plan, std::span<const StoredModule* const> replaced) {
  int64_t bytes = kEntryBytes;
  for (const Tensor& tensor : plan.store->tensors()) bytes += kEntryBytes + std::ssize(tensor.name);
  for (const StoredModule* module : replaced) bytes += kModuleTensors * (kEntryBytes + std::ssize(module->name));
  return bytes;
}

int64_t count_weights(std::span<const StoredModule* const> modules) {
  int64_t weights = 0;
  for (const StoredModule* module : modules) weights += module->rows * module->cols();
  return weights;
}

// A stack's companions follow its name after an underscore.
bool belongs_to(std::string_view tensor, const std::unordered_map<std::string_view, bool>& stacked) {
  for (size_t end = tensor.size(); end != std::string_view::npos && end != 0;
       end = tensor.find_last_of("._", end - 1)) {
    const auto module = stacked.find(tensor.substr(0, end));
    if (module != stacked.end() && (module->second || (end < tensor.size() && tensor[end] == '.'))) return true;
  }
  return false;
}

bool is_quantized(const Tensor& tensor) {
  const bool weights =
      tensor.name.ends_with("weight") || tensor.name.ends_with("weight_packed") || tensor.name.ends_with("blocks");
  return weights && !is_wide_float(tensor.dtype);
}

}  // namespace

Rewrite::Rewrite(const LoadPlan& plan, std::span<const StoredModule> all, std::span<const StoredModule* const> replaced,
                 const Packer* packer, const ExportOptions& options)
    : plan_(plan),
      packer_(packer),
      options_(options),
      writer_(options.source, options.folder, header_bytes(plan, replaced), options.shard_bytes),
      progress_("writing", count_weights(replaced),
                [](int64_t weights) { return fmt::format("{:.1f} M weights", static_cast<double>(weights) / 1e6); }) {
  std::unordered_map<std::string_view, bool> sources;
  for (const StoredModule* module : replaced) sources[module->source] = module->stacked;
  for (const StoredModule& module : all) {
    if (!sources.contains(module.source) && !module.is_embedding() && !module.stacked) {
      unquantized_.push_back(module.name);
    }
  }
  if (plan.binding->head_is_embedding) unquantized_.emplace_back("lm_head");

  int64_t dropped = 0;
  for (size_t index = 0; const Tensor& tensor : plan.store->tensors()) {
    const TensorUse use = plan.binding->uses[index++];
    if (use == TensorUse::format) {
      ++dropped;
    } else if (use != TensorUse::matrix || !belongs_to(tensor.name, sources)) {
      copy(tensor, use != TensorUse::unneeded);
    }
  }
  if (dropped != 0) {
    log_info("left out {} tensors that are not weights, such as scales for activations or the KV cache", dropped);
  }
}

void Rewrite::copy(const Tensor& tensor, bool needed) {
  if (!needed && options_.language_model_only) return;
  if (!needed && is_quantized(tensor)) {
    fail("{} is quantized, and lies outside what nibble reads of the model. --language-model-only leaves all that out",
         tensor.name);
  }
  constexpr std::string_view kWeight = ".weight";
  if (!needed && tensor.shape.size() == 2 && tensor.name.ends_with(kWeight)) {
    unquantized_.push_back(tensor.name.substr(0, tensor.name.size() - kWeight.size()));
  }
  writer_.add(tensor.name, tensor.dtype, tensor.shape, tensor.bytes);
}

// AutoGPTQ gives every module a bias of zeros, which other loaders do not expect.
void Rewrite::finish_module(const StoredModule& module, const std::vector<float>& bias) {
  if (!bias.empty() && (module.spec->needs_bias || std::ranges::count(bias, 0.0F) != module.rows)) {
    const Element element = module.parts.front().matrix->bias.element;
    writer_.add_floats(module.name + ".bias",
                       element == Element::bf16  ? DType::bf16
                       : element == Element::f16 ? DType::f16
                                                 : DType::f32,
                       {module.rows}, bias);
  }
  plan_.store->evict();
  progress_.advance(module.rows * module.cols());
}

int64_t Rewrite::finish() {
  Json config = read_json_file(options_.source / "config.json");
  const std::string inner = text_config_key(Config::read(options_.source / "config.json"));
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    config.erase(key);
    if (config.contains(inner) && config[inner].is_object()) config[inner].erase(key);
  }
  const bool has_towers = config.contains("vision_config") || config.contains("audio_config");
  if (packer_ != nullptr) config["quantization_config"] = packer_->config(unquantized_, has_towers);
  Json record;
  for (const auto& [key, value] : options_.record) record[key] = value;
  return writer_.finish(config, record);
}

}  // namespace nibble
