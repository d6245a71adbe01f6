#include <unordered_map>

#include "formats/packed_words.h"
#include "formats/readers.h"

namespace nibble {
namespace {

WordLayout layout_of_packing(const Config& packing) {
  const std::string name = packing.lowercase_or("auto_round:auto_gptq");
  if (name == "auto_round:auto_gptq" || name == "auto_round:gptq") return WordLayout::gptq_v1;
  if (name == "auto_round" || name == "auto_round:gptqmodel") return WordLayout::gptq_v2;
  if (name == "auto_round:auto_awq" || name == "auto_round:awq") return WordLayout::awq;
  packing.refuse("nibble reads only auto_round, alone or with :auto_gptq, :gptq, :gptqmodel, :auto_awq or :awq");
}

void require_integer_weights(const Config& rule) {
  if (rule["bits"].number_or(0) >= kUnquantizedBits) return;
  if (const std::string type = rule["data_type"].lowercase_or("int");
      type != "int" && type != "int_sym" && type != "int_asym") {
    rule["data_type"].refuse(
        "nibble reads only AutoRound's integer weights. Export with --format llm_compressor instead");
  }
}

class AutoRound final : public Format {
 public:
  explicit AutoRound(const Config& config)
      : words_{.layout = layout_of_packing(config.any_of({"packing_format", "backend"})),
               .symmetric = config["sym"].flag_or(false)},
        bits_(config["bits"].size_or(4)) {
    require_integer_weights(config);
    if (config["act_bits"].number_or(16) <= 8) {
      config["act_bits"].refuse("nibble reads only AutoRound's weight-only exports");
    }
    words_.hints.add_group(config["group_size"]);
    for (const auto& [name, rule] : config["extra_config"].members()) {
      require_integer_weights(rule);
      if (rule["bits"].number_or(0) < kUnquantizedBits) words_.allow_override(rule);
      exceptions_[name] = std::min(rule["bits"].size_or(bits_), kUnquantizedBits);
    }
  }

 private:
  std::optional<QuantMatrix> read_quantized(const Module& module) override { return read_packed_words(module, words_); }

  // Exceptions are written in the exporter's names, which can miss the file's, so only an exact one is believed.
  int declared_bits(const Module& module) const override {
    if (const auto found = exceptions_.find(module.name()); found != exceptions_.end()) return found->second;
    return exceptions_.empty() ? bits_ : 0;
  }

  WordSettings words_;
  int bits_;
  std::unordered_map<std::string, int> exceptions_;
};

}  // namespace

std::unique_ptr<Format> open_auto_round(const QuantSettings& settings) {
  return std::make_unique<AutoRound>(settings.config);
}

}  // namespace nibble
