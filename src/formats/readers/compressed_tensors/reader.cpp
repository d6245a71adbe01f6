#include <algorithm>
#include <array>

#include "formats/byte_codes.h"
#include "formats/readers.h"
#include "formats/readers/compressed_tensors/target_lists.h"
#include "formats/readers/compressed_tensors/transform_config.h"
#include "formats/scale_grid.h"

namespace nibble {
namespace {

constexpr std::array<std::string_view, 10> kFormats = {
    "dense",           "pack-quantized",       "int-quantized",        "float-quantized",
    "naive-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp6-pack-quantized",
    "mxfp8-quantized", "mixed-precision"};

void check_format(const Config& format) {
  if (std::ranges::count(kFormats, format.text_or("dense")) == 0) format.refuse("nibble does not read that layout");
}

struct GroupScheme {
  int bits = 0;
  bool floats = false;
  bool asymmetric = false;
  bool reorders_groups = false;
  bool quantized_input = false;
  ScaleHints hints;
};

GroupScheme read_group(const Config& group) {
  if (!group.is_object()) return {};  // the name of a preset, with its targets
  check_format(group["format"]);
  const Config weights = group["weights"];
  if (!weights) return {.bits = kUnquantizedBits};
  const std::string type = weights["type"].lowercase_or("int");
  if (type != "int" && type != "float") weights["type"].refuse("nibble reads only int and float weights");
  if (const Config inner = weights.any_of({"sub_block_structure", "scale_block_structure"})) {
    inner.refuse("nibble does not read blocks within blocks");
  }
  GroupScheme scheme{.bits = weights["num_bits"].size_or(8),
                     .floats = type == "float",
                     .asymmetric = !weights["symmetric"].flag_or(true)};
  const std::string order = weights["actorder"].json();
  scheme.reorders_groups = order == "true" || order == "\"group\"" || order == "\"dynamic\"";
  const Config input = group["input_activations"];
  scheme.quantized_input = input && input["num_bits"].number_or(8) <= 8 && input["type"].lowercase_or("int") == type;
  scheme.hints.add_group(weights["group_size"]);
  scheme.hints.set_block(weights["block_structure"]);
  return scheme;
}

// For a quantized module that the targets miss, because they were written in the exporter's names.
GroupScheme common_ground(std::vector<GroupScheme> schemes) {
  std::erase_if(schemes, [](const GroupScheme& scheme) { return scheme.bits == kUnquantizedBits; });
  GroupScheme common = schemes.empty() ? GroupScheme() : schemes.front();
  common.bits = kUnquantizedBits;
  for (const GroupScheme& scheme : schemes) {
    common.floats = common.floats && scheme.floats;
    common.asymmetric = common.asymmetric && scheme.asymmetric;
    common.reorders_groups = common.reorders_groups && scheme.reorders_groups;
    common.quantized_input = common.quantized_input && scheme.quantized_input;
    common.hints.groups.insert(common.hints.groups.end(), scheme.hints.groups.begin(), scheme.hints.groups.end());
  }
  return common;
}

struct Packing {
  int bits = 0;
  FieldOrder order = FieldOrder::stream;

  int64_t words(int64_t fields) const {
    return order == FieldOrder::stream ? ceil_div(fields * bits, 32) : ceil_div(fields, 32 / bits);
  }
};

// The width of the words decides; the config only breaks a tie. Releases up to 0.17 padded each word.
Packing find_packing(const Module& module, const Grid& words, int declared_bits) {
  for (const int bits : {declared_bits, 4, 8, 2, 3, 5, 6, 7, 1}) {
    for (const FieldOrder order : {FieldOrder::stream, FieldOrder::padded}) {
      const Packing packing{bits, order};
      if (bits >= 1 && bits <= 8 && words.is(module.rows(), packing.words(module.cols()))) return packing;
    }
  }
  module.refuse_shape(words, "pack-quantized matrix");
}

// Floats narrower than a byte: the width of a row tells FP6 from FP4.
QuantMatrix read_packed_floats(const Module& module, const Grid& codes) {
  const bool fp6 = codes.is(module.rows(), ceil_div(module.cols() * 6, 8));
  return fp6 ? fp6_matrix(module, codes, Element::e2m3) : fp4_matrix(module, codes);
}

class CompressedTensors final : public Format {
 public:
  CompressedTensors(const Config& config, const Config& model)
      : ignored_({config.any_of({"ignore", "ignored_layers"})}), rotations_(config["transform_config"]) {
    check_format(config["format"]);
    const Config sparsity = config["sparsity_config"]["format"];
    if (sparsity.text_or("dense") != "dense") sparsity.refuse("nibble does not read sparse layouts");
    // The routers show how many experts pruning left.
    const Config pruning = config["moe_sparsity_config"]["method"];
    if (pruning.text_or("prune") != "prune") pruning.refuse("nibble reads only experts that were pruned whole (prune)");
    compressed_ =
        config["quantization_status"].text_or("compressed") == "compressed" && config["format"].text_or("") != "dense";
    routers_are_linear_ = model["transformers_version"].text_or("5").starts_with("4.");

    std::vector<Config> targets;
    for (const auto& [name, group] : config["config_groups"].members()) {
      targets.push_back(group.is_object() ? group["targets"] : group);
      schemes_.push_back(read_group(group));
    }
    targets_ = TargetLists(targets);
    unmatched_ = common_ground(schemes_);
  }

  std::string_view reason_to_set_aside(std::string_view tensor) const override {
    if (rotations_.owns(tensor)) return "rotation matrices that are known, folded into the weights, or cancel out";
    if (!compressed_ && tensor.find(".weight_") != std::string_view::npos) {
      return "scales of weights that are stored uncompressed";
    }
    return Format::reason_to_set_aside(tensor);
  }

  void finish() const override { rotations_.require_all_applied(); }
  bool kv_scales_apply() const override { return !rotations_.rotates_keys(); }

 private:
  const GroupScheme& scheme_of(const Module& module) const {
    const std::optional<int> index = targets_.find(
        module.name(), module.kind() == ModuleClass::embedding ? ModuleClass::embedding : ModuleClass::linear);
    return index ? schemes_[*index] : unmatched_;
  }

  std::optional<QuantMatrix> read_quantized(const Module& module) override {
    const std::optional<Grid> packed = module.take("weight_packed");
    const std::optional<Grid> codes = packed ? packed : take_narrow_weight(module);
    if (!codes) return std::nullopt;
    const GroupScheme& scheme = scheme_of(module);
    module.take("weight_shape");  // the architecture gives it too

    Packing packing;
    QuantMatrix matrix;
    if (packed && packed->dtype() == DType::i32) {
      packing = find_packing(module, *codes, scheme.bits);
      matrix = module.matrix(codes->packed_along_rows(Element::offset_int, packing.bits, packing.order));
    } else if (packed || (scheme.floats && scheme.bits != 8 && is_integer(codes->dtype()))) {
      matrix = read_packed_floats(module, *codes);
    } else {
      if (codes->dtype() == DType::u8) codes->refuse("compressed-tensors stores 8-bit weights as I8 or F8_E4M3");
      matrix = byte_matrix(module, *codes);
    }

    const Grid scales = module.need("weight_scale", *codes);
    attach_scales(module, matrix, scales, scheme.hints);
    attach_global_scale(module, matrix, "weight_global_scale", *codes);
    if (scheme.reorders_groups && scales.cols > 1) module.need("weight_g_idx", *codes);
    attach_column_groups(module, matrix, "weight_g_idx", scheme.reorders_groups);
    if (scheme.asymmetric || module.find("weight_zero_point") != nullptr) {
      attach_zeros(module, matrix, module.need("weight_zero_point", *codes), scales, packing);
    }
    return matrix;
  }

  static void attach_zeros(const Module& module, QuantMatrix& matrix, const Grid& zeros, const Grid& scales,
                           const Packing& packing) {
    if (!is_integer(matrix.codes.element)) return;  // old releases stored zeros beside floats, which have no zero point
    if (packing.bits != 0 && zeros.dtype() == DType::i32 && zeros.is(packing.words(scales.rows), scales.cols)) {
      matrix.zeros = zeros.packed_down_columns(Element::offset_int, packing.bits, packing.order);
    } else {
      attach_plain_zeros(module, matrix, zeros, scales);
    }
  }

  void add_transforms(const Module& module, QuantMatrix& matrix) override {
    const bool was_linear = module.kind() == ModuleClass::bare_router && (routers_are_linear_ || !matrix.dense());
    rotations_.attach(module, was_linear ? ModuleClass::linear : module.kind(), matrix);
  }

  int declared_bits(const Module& module) const override {
    if (!compressed_) return 0;
    return ignored_.find(module.name(), module.kind()) ? kUnquantizedBits : scheme_of(module).bits;
  }

  bool quantizes_input(const Module& module) const override { return scheme_of(module).quantized_input; }

  std::vector<GroupScheme> schemes_;
  GroupScheme unmatched_;
  TargetLists targets_;
  TargetLists ignored_;
  TransformConfig rotations_;
  bool compressed_ = true;
  bool routers_are_linear_ = false;  // as they were before transformers 5
};

}  // namespace

std::unique_ptr<Format> open_compressed_tensors(const QuantSettings& settings) {
  return std::make_unique<CompressedTensors>(settings.config, settings.model);
}

}  // namespace nibble
