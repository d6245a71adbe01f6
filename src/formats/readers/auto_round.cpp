#include <algorithm>
#include <array>
#include <unordered_map>

#include "base/strings.h"
#include "formats/packed_words.h"
#include "formats/readers.h"

namespace nibble {
namespace {

// Such as "auto_round:gptq:exllamav2". Older releases add the kernel that they would run, which changes nothing stored.
WordLayout layout_of_packing(const Config& packing) {
  constexpr std::array<std::string_view, 8> kKernels = {"auto_round", "exllamav2", "triton", "tritonv2",
                                                        "cuda",       "gemm",      "qbits",  "torch"};
  std::vector<std::string> words = split(packing.lowercase_or("auto"), ':');
  const bool native = !words.empty() && words.front() == "auto_round";
  std::erase_if(words, [&](const std::string& word) { return std::ranges::count(kKernels, word) != 0; });
  if (words.empty() && native) return WordLayout::gptq_v2;
  const std::string name = words.size() == 1 ? words.front() : "";
  if (name == "auto_gptq" || name == "gptq" || name == "auto") return WordLayout::gptq_v1;
  if (name == "gptqmodel" && native) return WordLayout::gptq_v2;
  if (name == "auto_awq" || name == "awq") return WordLayout::awq;
  packing.refuse("nibble reads only auto_round, alone or with :auto_gptq, :gptq, :gptqmodel, :auto_awq or :awq");
}

// For the whole model, or for one module of extra_config.
void require_plain_integers(const Config& rule) {
  if (rule["bits"].number_or(0) >= kUnquantizedBits) return;
  if (const std::string type = rule["data_type"].lowercase_or("int");
      type != "int" && type != "int_sym" && type != "int_asym") {
    rule["data_type"].refuse(
        "nibble reads only AutoRound's integer weights. Export with --format llm_compressor instead");
  }
  if (rule["super_bits"].number_or(0) > 0) rule["super_bits"].refuse("nibble does not read quantized scales");
  if (!rule["rotation_config"].members().empty()) {
    rule["rotation_config"].refuse("nibble does not implement AutoRound's run-time rotations");
  }
}

// R2, and R1 unless it is online, are folded into the weights.
void refuse_online_rotations(const Config& spinquant) {
  for (const std::string_view key : {"online_r1_rotation", "r3", "r4"}) {
    if (spinquant[key].flag_or(false) && (key != "online_r1_rotation" || spinquant["r1"].flag_or(true))) {
      spinquant[key].refuse("nibble does not implement AutoRound's run-time rotations");
    }
  }
}

class AutoRound final : public Format {
 public:
  explicit AutoRound(const Config& config)
      : words_{.layout = layout_of_packing(config.any_of({"packing_format", "backend"})),
               .symmetric = config["sym"].flag_or(false),
               .five_to_seven_bits = true},
        bits_(config["bits"].size_or(4)) {
    require_plain_integers(config);
    refuse_online_rotations(config["spinquant_config"]);
    if (config["act_bits"].number_or(16) <= 8) {
      config["act_bits"].refuse("nibble reads only AutoRound's weight-only exports");
    }
    words_.hints.add_group(config["group_size"]);
    for (const auto& [name, rule] : config["extra_config"].members()) {
      require_plain_integers(rule);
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
