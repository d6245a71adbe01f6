#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "export/packers/packer.h"

namespace nibble {
namespace {

constexpr int64_t kMinRefinedGroup = 16;

bool is_microscaled(const CodedMatrix& matrix) {
  return matrix.scale_kind == ScaleKind::e8m0 && matrix.group == 32 && matrix.row_block == 1;
}
bool is_nvfp4(const CodedMatrix& matrix) {
  return matrix.kind == CodeKind::fp4 && matrix.scale_kind == ScaleKind::e4m3 && matrix.group == 16;
}

// Only blocks may be ragged.
int64_t even_group(const CodedMatrix& matrix) {
  return matrix.row_block > 1 ? matrix.group : std::gcd(matrix.group, matrix.cols);
}

const char* format_of(const CodedMatrix& matrix) {
  if (matrix.is_integer()) return "pack-quantized";
  if (matrix.kind == CodeKind::fp8) return is_microscaled(matrix) ? "mxfp8-quantized" : "float-quantized";
  return is_nvfp4(matrix) ? "nvfp4-pack-quantized" : "mxfp4-pack-quantized";
}

DType scale_type(const CodedMatrix& matrix) {
  if (is_nvfp4(matrix)) return DType::f8_e4m3;
  if (!matrix.is_integer() && is_microscaled(matrix)) return DType::u8;
  return matrix.scale_kind == ScaleKind::bf16  ? DType::bf16
         : matrix.scale_kind == ScaleKind::f16 ? DType::f16
                                               : DType::f32;
}

Json scheme_of(const CodedMatrix& matrix) {
  Json weights = {{"num_bits", code_bits(matrix.kind)},
                  {"type", matrix.is_integer() ? "int" : "float"},
                  {"symmetric", matrix.zeros.empty()},
                  {"strategy", "channel"},
                  {"dynamic", false}};
  if (matrix.row_block > 1) {
    weights["strategy"] = "block";
    weights["block_structure"] = {matrix.row_block, matrix.group};
  } else if (matrix.groups() > 1 || scale_type(matrix) < DType::f16) {
    weights["strategy"] = is_nvfp4(matrix) ? "tensor_group" : "group";
    weights["group_size"] = matrix.group;
  }
  if (scale_type(matrix) < DType::f16) {
    weights["scale_dtype"] = is_nvfp4(matrix) ? "torch.float8_e4m3fn" : "torch.uint8";
  }
  return {{"format", format_of(matrix)}, {"weights", weights}};
}

// The format divides by it. Not every float is the reciprocal of one, and then a weight moves by a part in ten million.
float global_divisor(float scale) {
  const float nearest = 1 / scale;
  for (const float divisor : {nearest, std::nextafter(nearest, 0.0F), std::nextafter(nearest, 2 * nearest)}) {
    if (1 / divisor == scale) return divisor;
  }
  return nearest;
}

// transformers renames what lies under "language_model." before it looks for these.
Json targets_of(const std::vector<std::string>& modules) {
  Json targets = Json::array();
  for (const std::string& module : modules) {
    std::string_view inner = module;
    if (!inner.starts_with("language_model.")) {
      targets.push_back(module);
      continue;
    }
    inner.remove_prefix(inner.find('.') + 1);
    if (inner.starts_with("model.")) inner.remove_prefix(inner.find('.') + 1);
    targets.push_back(fmt::format(R"(re:(.*\.)?{}$)", inner));
  }
  return targets;
}

class CompressedTensorsPacker final : public Packer {
 public:
  void survey(const StoredModule& /*module*/, const CodedMatrix& matrix) override {
    if (matrix.kind == CodeKind::fp4 && !is_nvfp4(matrix) && !is_microscaled(matrix)) {
      fail("its FP4 is neither NVFP4 nor MXFP4");
    }
    if (!matrix.column_groups.empty()) fail("its groups are reordered, which that format no longer allows");
    const bool refinable = scale_type(matrix) >= DType::f16 && even_group(matrix) >= kMinRefinedGroup;
    if (even_group(matrix) != matrix.group && !refinable) fail("its last group of {} is not whole", matrix.group);
  }

  void write(const StoredModule& module, CodedMatrix matrix, CheckpointWriter& writer) override {
    matrix.refine_groups(even_group(matrix));
    const std::string name = module.name + ".weight";
    write_codes(name, matrix, writer);
    writer.add_floats(name + "_scale", scale_type(matrix), {ceil_div(matrix.rows, matrix.row_block), matrix.groups()},
                      matrix.scales);
    if (is_nvfp4(matrix)) {
      writer.add(name + "_global_scale", DType::f32, {1}, std::vector{global_divisor(matrix.global_scale)});
    }
    if (!matrix.zeros.empty()) {
      const int fields = 32 / code_bits(matrix.kind);
      const int64_t rows = ceil_div(matrix.rows, fields);
      writer.add(name + "_zero_point", DType::i32, {rows, matrix.groups()},
                 pack_words<uint32_t>(rows, matrix.groups(), code_bits(matrix.kind),
                                      [&](int64_t word, int64_t group, int place) {
                                        return matrix.zero(std::min(word * fields + place, matrix.rows - 1), group);
                                      }));
    }
    const Json scheme = scheme_of(matrix);
    auto group = std::ranges::find_if(
        groups_, [&](const Group& one) { return one.scheme == scheme && one.embeds == module.is_embedding(); });
    if (group == groups_.end()) group = groups_.insert(group, {scheme, module.is_embedding()});
    group->modules.push_back(module.name);
  }

  // Names beat a class, so the largest group can be all the other linear layers.
  Json config(const std::vector<std::string>& unquantized, bool has_towers) const override {
    const auto largest = std::ranges::max_element(
        groups_, {}, [](const Group& group) { return group.embeds ? 0 : group.modules.size(); });
    Json config = {{"quant_method", "compressed-tensors"},
                   {"quantization_status", "compressed"},
                   {"format", largest->scheme["format"]}};
    for (size_t index = 0; index < groups_.size(); ++index) {
      const Group& group = groups_[index];
      Json& entry = config["config_groups"][fmt::format("group_{}", index)] = group.scheme;
      entry["targets"] = &group == &*largest && !group.embeds ? Json::array({"Linear"}) : targets_of(group.modules);
      if (group.scheme["format"] != largest->scheme["format"]) config["format"] = "mixed-precision";
    }
    config["ignore"] = targets_of(unquantized);
    // Loaders rename a tower's modules, and build them even if their weights are left out.
    for (const char* tower : {"vision", "visual", "audio", "multi_modal", "mm_projector"}) {
      if (has_towers) config["ignore"].push_back(fmt::format("re:.*{}.*", tower));
    }
    return config;
  }

 private:
  struct Group {
    Json scheme;
    bool embeds = false;
    std::vector<std::string> modules;
  };

  static void write_codes(const std::string& name, const CodedMatrix& matrix, CheckpointWriter& writer) {
    if (matrix.kind == CodeKind::fp8) return writer.add(name, DType::f8_e4m3, {matrix.rows, matrix.cols}, matrix.codes);
    const int bits = code_bits(matrix.kind);
    const int fields = matrix.is_integer() ? 32 / bits : 2;
    const int64_t words = ceil_div(matrix.cols, fields);
    const auto code = [&](int64_t row, int64_t word, int place) {
      return word * fields + place < matrix.cols ? matrix.codes[row * matrix.cols + word * fields + place] : 0;
    };
    if (!matrix.is_integer()) {
      return writer.add(name + "_packed", DType::u8, {matrix.rows, words},
                        pack_words<uint8_t>(matrix.rows, words, bits, code));
    }
    writer.add(name + "_packed", DType::i32, {matrix.rows, words},
               pack_words<uint32_t>(matrix.rows, words, bits, code));
    writer.add(name + "_shape", DType::i64, {2}, std::vector{matrix.rows, matrix.cols});
  }

  std::vector<Group> groups_;
};

}  // namespace

std::unique_ptr<Packer> make_compressed_tensors_packer() { return std::make_unique<CompressedTensorsPacker>(); }

}  // namespace nibble
