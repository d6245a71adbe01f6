#include "formats/name_rules.h"
#include "formats/packed_words.h"
#include "formats/readers.h"

namespace nibble {
namespace {

class Awq final : public Format {
 public:
  explicit Awq(const Config& config) {
    for (const Config& version : {config["version"], config["format"], config["checkpoint_format"]}) {
      if (version.lowercase_or("gemm") != "gemm") version.refuse("nibble reads only AWQ's GEMM layout");
    }
    if (config["backend"].lowercase_or("") == "llm-awq") {
      config["backend"].refuse("nibble reads only AWQ's GEMM layout");
    }
    if (const Config bits = config.any_of({"bits", "w_bit"}); bits.size_or(4) != 4) {
      bits.refuse("AWQ has only 4-bit weights");
    }
    if (config["pack_method"].text_or("reorder") != "reorder") {
      config["pack_method"].refuse("nibble reads AWQ only in its usual order");
    }
    words_.hints.add_group(config.any_of({"group_size", "q_group_size"}));
    words_.reorders_groups = config["desc_act"].flag_or(false);
    for (const auto& [pattern, rule] : config["dynamic"].members()) words_.allow_override(rule);
    for (const Config& part : config["modules_to_not_convert"].items()) skipped_.add_substring(part.text());
  }

 private:
  std::optional<QuantMatrix> read_quantized(const Module& module) override { return read_packed_words(module, words_); }

  // The list is too loose to contradict: "gate" means the router, but is also a part of gate_proj.
  int declared_bits(const Module& module) const override { return skipped_.matches(module.name()) ? 0 : 4; }

  WordSettings words_{.layout = WordLayout::awq};
  NameRules skipped_;
};

}  // namespace

std::unique_ptr<Format> open_awq(const QuantSettings& settings) { return std::make_unique<Awq>(settings.config); }

}  // namespace nibble
