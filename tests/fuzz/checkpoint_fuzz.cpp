// A config with a list of tensors, {"config": {...}, "tensors": {"name": ["BF16", [4, 8]]}}, planned and then read.
// Mutations keep it valid JSON, so that they reach the families and the readers.
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "base/numbers.h"
#include "plan/deep_check.h"
#include "plan/lowering.h"
#include "plan/program/work_shape.h"

namespace nibble {
namespace {

constexpr int64_t kMaxValueBytes = 4 << 20;

Json parse_or_null(const uint8_t* data, size_t size) {
  Json document;
  Findings().attempt([&] { document = parse_json({reinterpret_cast<const char*>(data), size}, "input"); });
  return document;
}

void list_nodes(Json& node, std::vector<Json*>& nodes) {
  nodes.push_back(&node);
  if (!node.is_structured()) return;
  for (Json& child : node) list_nodes(child, nodes);
}

void mutate(Json& part, std::mt19937& random) {
  static const Json kValues =
      Json::parse(R"([0, 1, 2, 3, 7, 8, 16, 33, 512, 16777216, 2147483648, -1, 0.5, 1e-40, 1e300,
      -9223372036854775808, true, false, null, "", "re:.*", "Linear", "input", "output", "group", "per_group", "int4", "uint8", "yarn",
      "longrope", "gptq", "awq", "quark", "fp8", "modelopt", "bitsandbytes", "gemma4", "llama4", "laguna", "gpt_oss", "phi3",
      "chunked_attention", "U8", "I8", "I16", "I32", "I64", "F8_E4M3", "F8_E8M0", "F16", "F32", "F64", "F4", "BOOL", [], {}, [1], [1, 1]])");
  std::vector<Json*> nodes;
  list_nodes(part, nodes);
  Json& node = *nodes[random() % nodes.size()];
  const uint32_t choice = random() % 8;
  if (choice == 0) {
    node = Json(*nodes[random() % nodes.size()]);
  } else if (choice < 3 && node.is_structured() && !node.empty()) {
    node.erase(std::next(node.begin(), static_cast<int>(random() % node.size())));
  } else if (choice < 5 && node.is_number_unsigned()) {
    node = choice == 3 ? node.get<uint64_t>() / 2 : node.get<uint64_t>() + 1;
  } else {
    node = kValues[random() % kValues.size()];
  }
}

void write_tensors(const Json& tensors, const std::filesystem::path& path) {
  std::string header = "{";
  int64_t end = 0;
  for (const auto& [name, entry] : tensors.items()) {
    double bits = dtype_bits(parse_dtype(entry.at(0).get<std::string>()).value_or(DType::u8));
    for (const Json& extent : entry.at(1)) bits *= extent.get<double>();
    if (!(bits >= 0 && bits / 8 < static_cast<double>(kMaxValueBytes - end))) continue;
    const int64_t begin = std::exchange(end, end + ceil_div(static_cast<int64_t>(bits), 8));
    header += fmt::format(R"({}:{{"dtype":{},"shape":{},"data_offsets":[{},{}]}},)", Json(name).dump(), entry[0].dump(),
                          entry[1].dump(), begin, end);
  }
  header.back() = '}';
  const uint64_t length = header.size();
  std::ofstream(path).write(reinterpret_cast<const char*>(&length), sizeof(length)) << header;
  std::filesystem::resize_file(path, sizeof(length) + length + end);
}

void require_within_its_tensor(const TensorStore& store, const Plane& plane, int64_t rows, int64_t cols) {
  if (!plane || plane.data == nullptr) return;
  const std::span<const std::byte> bytes = store.find(plane.name)->bytes;
  // The sanitizer does not watch mapped files.
  if (plane.data + plane.row_offset(rows - 1) + plane.col_offset(cols - 1) >= bytes.data() + bytes.size()) std::abort();
}

void plan_and_read(const std::filesystem::path& folder, size_t variant) {
  LoadPlan plan = plan_load(
      folder,
      {.ranks = 1 + static_cast<int>(variant % 3), .expert_parallel = variant % 2 == 0, .fp8_cache = variant % 5 == 0});
  if (!plan.findings.ok()) return;
  for (const std::vector<QuantMatrix>& copies : plan.binding->matrices) {
    for (const QuantMatrix& matrix : copies) {
      const int64_t rows = matrix.rows.stored(matrix.rows.count - 1) + 1;
      require_within_its_tensor(*plan.store, matrix.codes, rows, matrix.cols.count);
      require_within_its_tensor(*plan.store, matrix.bias, rows, 1);
      for (const Plane& grid : {matrix.scales, matrix.zeros}) {
        require_within_its_tensor(*plan.store, grid, ceil_div(rows, matrix.rows.block),
                                  ceil_div(matrix.cols.count, matrix.cols.block));
      }
    }
  }
  for (int rank = 0; rank < plan.options.ranks; ++rank) work_shape(lower(plan, {rank}));
  ThreadPool pool(1);
  if (variant % 8 == 0) check_values(*plan.spec, *plan.binding, pool, plan.findings);
}

}  // namespace
}  // namespace nibble

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size, unsigned seed) {
  nibble::Json document = nibble::parse_or_null(data, size);
  if (!document.is_object()) return size;
  std::mt19937 random(seed);
  nibble::mutate(document[random() % 3 == 0 ? "tensors" : "config"], random);
  const std::string text = document.dump();
  if (text.size() > max_size) return size;
  std::memcpy(data, text.data(), text.size());
  return text.size();
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const std::filesystem::path kFolder =
      std::filesystem::temp_directory_path() / fmt::format("nibble-fuzz-{}", getpid());
  std::filesystem::create_directory(kFolder);
  try {
    const nibble::Json document = nibble::parse_or_null(data, size);
    std::ofstream(kFolder / "config.json") << document.at("config").dump();
    nibble::write_tensors(document.at("tensors"), kFolder / "model.safetensors");
  } catch (const nibble::Json::exception&) {
    return -1;
  }
  nibble::plan_and_read(kFolder, size);
  return 0;
}
