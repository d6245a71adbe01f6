#include "formats/name_rules.h"
#include "formats/packed_words.h"
#include "formats/readers.h"

namespace nibble {
namespace {

WordLayout layout_of(const Config& config) {
  if (config["is_marlin_format"].flag_or(false)) {
    config["is_marlin_format"].refuse(
        "nibble does not read weights that were repacked for Marlin. Use the GPTQ original");
  }
  const Config format = config.any_of({"checkpoint_format", "format"});
  const std::string name = format.lowercase_or("gptq");
  if (name != "gptq" && name != "gptq_v2") format.refuse("nibble reads only the layouts gptq and gptq_v2");
  return name == "gptq" ? WordLayout::gptq_v1 : WordLayout::gptq_v2;
}

class Gptq final : public Format {
 public:
  explicit Gptq(const Config& config) : words_{.layout = layout_of(config), .symmetric = config["sym"].flag_or(false)} {
    const Config bits = config.any_of({"bits", "w_bit", "wbits"});
    bits_ = bits.size_or(4);
    if (bits_ != 2 && bits_ != 3 && bits_ != 4 && bits_ != 8) bits.refuse("nibble reads GPTQ at 2, 3, 4 and 8 bits");
    words_.hints.add_group(config.any_of({"group_size", "q_group_size"}));
    for (const auto& [pattern, rule] : config["dynamic"].members()) {
      words_.allow_override(rule);
      const bool signed_rule = pattern.starts_with("-:") || pattern.starts_with("+:");
      const int rule_bits = pattern.starts_with("-:") ? kUnquantizedBits : rule["bits"].size_or(bits_);
      rules_.add_regex(pattern.substr(signed_rule ? 2 : 0), rule_bits);
    }
    reorders_groups_ = config["desc_act"].flag_or(false) && !config["static_groups"].flag_or(false);
    words_.reorders_groups = words_.reorders_groups || reorders_groups_;
    lists_modules_ = static_cast<bool>(config["modules_in_block_to_quantize"]);
    from_gptqmodel_ =
        config["meta"].is_object() && config["meta"]["quantizer"].json().find("gptqmodel:") != std::string::npos;
  }

  bool halves_fused_experts() const override { return from_gptqmodel_; }

 private:
  std::optional<QuantMatrix> read_quantized(const Module& module) override { return read_packed_words(module, words_); }

  int declared_bits(const Module& module) const override {
    return lists_modules_ ? 0 : rules_.find(module.name()).value_or(bits_);
  }

  void note_doubts(const Module& module, const QuantMatrix& matrix, FindingList& notes) const override {
    if (!reorders_groups_ || matrix.groups == 1 || matrix.column_groups) return;
    notes.add(fmt::format("{} has no g_idx, though desc_act is true, so its groups are taken in order. If the export "
                          "lost that tensor, the answers will be wrong",
                          module.name()),
              "g_idx");
  }

  WordSettings words_;
  NameRules rules_;
  int bits_ = 0;
  bool reorders_groups_ = false;
  bool lists_modules_ = false;
  bool from_gptqmodel_ = false;
};

}  // namespace

std::unique_ptr<Format> open_gptq(const QuantSettings& settings) { return std::make_unique<Gptq>(settings.config); }

}  // namespace nibble
