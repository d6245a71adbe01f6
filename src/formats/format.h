#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/findings.h"
#include "checkpoint/config.h"
#include "formats/module.h"

namespace nibble {

// One producer's reader. It only translates names and packing into a QuantMatrix.
class Format {
 public:
  virtual ~Format() = default;

  // The module as its tensors have it, quantized or not, with its bias. Config that they contradict becomes a note.
  QuantMatrix read(const Module& module, FindingList& notes);
  // What must run around the module's product. read() includes it; a tied head has nothing else to read.
  virtual void add_transforms(const Module& /*module*/, QuantMatrix& /*matrix*/) {}

  // After the last module. Throws if the config asks for something that no module gave it.
  virtual void finish() const {}

  // Why a tensor that no module took is not needed, or empty if that is not known.
  virtual std::string_view reason_to_set_aside(std::string_view tensor) const;
  // False if the stored KV scales were measured on other keys than nibble caches.
  virtual bool kv_scales_apply() const { return true; }
  // True if the producer splits a fused gate and up in the middle, even where their rows alternate.
  virtual bool halves_fused_experts() const { return false; }

 protected:
  // Nothing if the module is stored unquantized.
  virtual std::optional<QuantMatrix> read_quantized(const Module& module) = 0;
  // The bits that the config gives the module's weights: 16 if it leaves them alone, 0 if it does not say.
  virtual int declared_bits(const Module& module) const = 0;
  // Whether the config has the module's activations quantized too, to the kind of its weights.
  virtual bool quantizes_input(const Module& /*module*/) const { return false; }

  virtual void note_doubts(const Module& /*module*/, const QuantMatrix& /*matrix*/, FindingList& /*notes*/) const {}

  // The module's `weight`, unless it is absent or ordinary floats.
  static std::optional<Grid> take_narrow_weight(const Module& module);
};

inline constexpr int kUnquantizedBits = 16;

// The quantization settings, gathered from config.json and the side files that producers write.
struct QuantSettings {
  std::string method;  // empty for an unquantized model
  Config config;
  Config model;  // config.json
};

QuantSettings find_quant_settings(const std::filesystem::path& folder, const Config& model, Findings& findings);

// From the config alone, and for any method: "GPTQ, 4 bits, groups of 128".
std::string describe(const QuantSettings& settings);

// Throws an Error that names a method or a setting that nibble does not implement.
std::unique_ptr<Format> open_format(const QuantSettings& settings, FindingList& notes);

}  // namespace nibble
