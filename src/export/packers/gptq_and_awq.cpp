#include <algorithm>
#include <array>
#include <map>
#include <numeric>

#include "base/error.h"
#include "base/strings.h"
#include "export/packers/packer.h"

// Both have integer codes in whole words, and float16 scales as [groups, rows].
namespace nibble {
namespace {

void require_common_form(const StoredModule& module, const CodedMatrix& matrix) {
  if (module.is_embedding()) fail("it is a quantized embedding");
  if (!matrix.is_integer()) fail("its codes are floats");
  if (std::ranges::any_of(matrix.scales, [](float scale) { return f16_to_float(float_to_f16(scale)) != scale; })) {
    fail("float16 would round its scales");
  }
  const int fields = 32 / code_bits(matrix.kind);
  if (matrix.rows % fields != 0 || matrix.cols % fields != 0) fail("its sides are not multiples of {}", fields);
}

void write_scales(const std::string& module, const CodedMatrix& matrix, CheckpointWriter& writer) {
  std::vector<float> scales(matrix.scales.size());
  for (int64_t at = 0; at < std::ssize(scales); ++at) {
    scales[at] = matrix.scales[at % matrix.rows * matrix.groups() + at / matrix.rows];
  }
  writer.add_floats(module + ".scales", DType::f16, {matrix.groups(), matrix.rows}, scales);
}

std::string exact_pattern(const std::string& module) { return "^" + replace_all(module, ".", "\\.") + "$"; }

class GptqPacker final : public Packer {
 public:
  void survey(const StoredModule& module, const CodedMatrix& matrix) override {
    require_common_form(module, matrix);
    // The usual version stores each zero point less one, and readers disagree on what that makes of a 0.
    second_version_ = second_version_ || std::ranges::count(matrix.zeros, 0) != 0;
    const Json settings = {{"bits", code_bits(matrix.kind)},
                           {"group_size", matrix.groups() == 1 ? -1 : matrix.group},
                           {"sym", matrix.zeros.empty()},
                           {"desc_act", !matrix.column_groups.empty()}};
    modules_[settings.dump()].push_back(module.name);
    has_head_ = has_head_ || module.name.ends_with("lm_head");
  }

  void write(const StoredModule& module, CodedMatrix matrix, CheckpointWriter& writer) override {
    const int bits = code_bits(matrix.kind);
    const int fields = 32 / bits;
    writer.add(module.name + ".qweight", DType::i32, {matrix.cols / fields, matrix.rows},
               pack_words<uint32_t>(matrix.cols / fields, matrix.rows, bits, [&](int64_t word, int64_t row, int place) {
                 return matrix.codes[row * matrix.cols + word * fields + place];
               }));
    writer.add(
        module.name + ".qzeros", DType::i32, {matrix.groups(), matrix.rows / fields},
        pack_words<uint32_t>(matrix.groups(), matrix.rows / fields, bits, [&](int64_t group, int64_t word, int place) {
          return matrix.zero(word * fields + place, group) - (second_version_ ? 0 : 1);
        }));
    write_scales(module.name, matrix, writer);
    for (int64_t col = std::ssize(matrix.column_groups); col < matrix.cols; ++col) {
      matrix.column_groups.push_back(static_cast<int32_t>(col / matrix.group));
    }
    writer.add(module.name + ".g_idx", DType::i32, {matrix.cols}, matrix.column_groups);
  }

  Json config(const std::vector<std::string>& unquantized, bool /*has_towers*/) const override {
    const auto usual = std::ranges::max_element(modules_, {}, [](const auto& entry) { return entry.second.size(); });
    Json config = {
        {"quant_method", "gptq"}, {"checkpoint_format", second_version_ ? "gptq_v2" : "gptq"}, {"lm_head", has_head_}};
    config.update(Json::parse(usual->first));
    for (const std::string& module : unquantized) {
      if (!module.ends_with("lm_head")) config["dynamic"]["-:" + exact_pattern(module)] = Json::object();
    }
    for (const auto& [settings, modules] : modules_) {
      for (const std::string& module : std::span(modules).first(settings == usual->first ? 0 : modules.size())) {
        config["dynamic"]["+:" + exact_pattern(module)] = Json::parse(settings);
      }
    }
    return config;
  }

 private:
  std::map<std::string, std::vector<std::string>> modules_;  // by their settings
  bool second_version_ = false;
  bool has_head_ = false;
};

// All its modules have one group size.
class AwqPacker final : public Packer {
 public:
  void survey(const StoredModule& module, const CodedMatrix& matrix) override {
    constexpr int64_t kMinGroup = 32;
    require_common_form(module, matrix);
    if (matrix.kind != CodeKind::int4) fail("its codes have more than 4 bits");
    if (!matrix.column_groups.empty()) fail("its groups are reordered");
    const int64_t own = std::gcd(std::gcd(matrix.group, matrix.cols), int64_t{128});
    if (own < kMinGroup) fail("its groups of {} are not whole multiples of {}", matrix.group, kMinGroup);
    group_ = std::gcd(group_, own);
  }

  void write(const StoredModule& module, CodedMatrix matrix, CheckpointWriter& writer) override {
    static constexpr std::array kOrder = {0, 2, 4, 6, 1, 3, 5, 7};
    matrix.refine_groups(group_);
    const int64_t words = matrix.rows / 8;
    writer.add(module.name + ".qweight", DType::i32, {matrix.cols, words},
               pack_words<uint32_t>(matrix.cols, words, 4, [&](int64_t col, int64_t word, int place) {
                 return matrix.codes[(8 * word + kOrder[place]) * matrix.cols + col];
               }));
    writer.add(module.name + ".qzeros", DType::i32, {matrix.groups(), words},
               pack_words<uint32_t>(matrix.groups(), words, 4, [&](int64_t group, int64_t word, int place) {
                 return matrix.zero(8 * word + kOrder[place], group);
               }));
    write_scales(module.name, matrix, writer);
  }

  Json config(const std::vector<std::string>& unquantized, bool /*has_towers*/) const override {
    return {{"quant_method", "awq"}, {"bits", 4},         {"group_size", group_},
            {"zero_point", true},    {"version", "gemm"}, {"modules_to_not_convert", unquantized}};
  }

 private:
  int64_t group_ = 0;
};

}  // namespace

std::unique_ptr<Packer> make_gptq_packer() { return std::make_unique<GptqPacker>(); }
std::unique_ptr<Packer> make_awq_packer() { return std::make_unique<AwqPacker>(); }

}  // namespace nibble
