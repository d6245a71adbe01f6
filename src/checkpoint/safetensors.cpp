#include "checkpoint/safetensors.h"

#include <simdjson.h>

#include <algorithm>
#include <filesystem>

#include "base/error.h"
#include "base/numbers.h"
#include "base/os/text_file.h"

namespace nibble {
namespace {

using simdjson::SUCCESS;
namespace dom = simdjson::dom;

constexpr uint64_t kMaxElements = uint64_t{1} << 48;
constexpr std::string_view kDownloadAgain = "The file is damaged; download it again";

dom::object parse_object(dom::parser& parser, std::string_view text, std::string_view what) {
  dom::object object;
  if (const auto error = parser.parse(text.data(), text.size()).get(object); error != SUCCESS) {
    fail("{} is not a JSON object ({}). {}", what, simdjson::error_message(error), kDownloadAgain);
  }
  return object;
}

std::string_view header_text(std::span<const std::byte> content, std::string_view file) {
  const std::string_view text(reinterpret_cast<const char*>(content.data()), content.size());
  refuse_lfs_pointer(text, file);
  if (text.starts_with("GGUF")) fail("{} is a GGUF file, whatever its name says. nibble reads safetensors", file);
  if (text.starts_with("PK\x03\x04")) {
    fail("{} is a pickle archive, whatever its name says. nibble reads safetensors", file);
  }
  if (text.size() < 8) fail("{} is truncated: it has only {} bytes. Download it again", file, text.size());
  const auto length = load_unaligned<uint64_t>(text.data());
  if (length > kMaxHeaderBytes) {
    fail("{} is not a safetensors file: its header would be {} bytes, and the limit is {}", file, length,
         kMaxHeaderBytes);
  }
  if (length > text.size() - 8) {
    fail("{} is truncated: it has {} bytes, and its header alone needs {}. Download it again", file, text.size(),
         length + 8);
  }
  return text.substr(8, length);
}

// False unless `value` is a short list of modest whole numbers.
bool read_counts(simdjson::simdjson_result<dom::element> value, std::vector<int64_t>& counts) {
  dom::array items;
  if (value.get(items) != SUCCESS || items.size() > kMaxTensorAxes) return false;
  counts.clear();
  counts.reserve(items.size());
  for (const dom::element item : items) {
    uint64_t count = 0;
    if (item.get(count) != SUCCESS || count > kMaxElements * 8) return false;
    counts.push_back(static_cast<int64_t>(count));
  }
  return true;
}

int64_t stored_bytes(const Tensor& tensor) {
  uint64_t elements = 1;
  for (const int64_t extent : tensor.shape) {
    if (__builtin_mul_overflow(elements, static_cast<uint64_t>(extent), &elements) || elements > kMaxElements) {
      fail("{}: {} has the absurd size {}. {}", tensor.file, tensor.name, tensor.form(), kDownloadAgain);
    }
  }
  return ceil_div(static_cast<int64_t>(elements) * dtype_bits(tensor.dtype), 8);
}

struct Extent {
  int64_t begin;
  int64_t end;
  size_t tensor;
};

// Fills in the type and shape, and leaves the two offsets in `offsets`.
void read_entry(dom::element entry, Tensor& tensor, std::vector<int64_t>& offsets) {
  std::string_view type;
  if (entry["dtype"].get(type) != SUCCESS || !read_counts(entry["shape"], tensor.shape) ||
      !read_counts(entry["data_offsets"], offsets) || offsets.size() != 2) {
    fail("{}: {} lacks a valid dtype, shape or data_offsets. {}", tensor.file, tensor.name, kDownloadAgain);
  }
  const std::optional<DType> dtype = parse_dtype(type);
  if (!dtype) {
    fail("{}: {} has the dtype '{}', which nibble does not read", tensor.file, tensor.name, printable(type, 40));
  }
  tensor.dtype = *dtype;
  if (offsets[1] - offsets[0] != stored_bytes(tensor)) {
    fail("{}: {} is {}, which takes {} bytes, but its offsets are {} to {}. {}", tensor.file, tensor.name,
         tensor.form(), stored_bytes(tensor), offsets[0], offsets[1], kDownloadAgain);
  }
}

void place_tensors(std::vector<Extent>& extents, std::span<const std::byte> data, std::vector<Tensor>& tensors) {
  std::ranges::sort(extents, {}, [](const Extent& extent) { return std::pair(extent.begin, extent.end); });
  const Extent* previous = nullptr;
  for (const Extent& extent : extents) {
    Tensor& tensor = tensors[extent.tensor];
    if (extent.end > std::ssize(data)) {
      fail(
          "{} is truncated: {} lies past its end. It holds {} bytes of data, and the header describes {}. Download it "
          "again",
          tensor.file, tensor.name, data.size(), std::max(extent.end, extents.back().end));
    }
    if (extent.begin == extent.end) continue;
    if (previous != nullptr && extent.begin < previous->end) {
      fail("{}: {} and {} overlap. {}", tensor.file, tensors[previous->tensor].name, tensor.name, kDownloadAgain);
    }
    tensor.bytes = data.subspan(extent.begin, extent.end - extent.begin);
    previous = &extent;
  }
}

bool stays_in_folder(const std::filesystem::path& path) {
  return !path.empty() && !path.is_absolute() && path.native().find('\0') == std::string::npos &&
         std::ranges::none_of(path, [](const std::filesystem::path& part) { return part == ".."; });
}

}  // namespace

std::vector<Tensor> parse_safetensors(std::span<const std::byte> content, std::string_view file) {
  const std::string_view header = header_text(content, file);
  dom::parser parser;
  std::vector<Tensor> tensors;
  std::vector<Extent> extents;
  std::vector<int64_t> offsets;
  for (const auto& [name, entry] : parse_object(parser, header, fmt::format("the header of {}", file))) {
    if (name == "__metadata__") continue;
    if (name.size() > kMaxTensorNameBytes) {
      fail("{}: a tensor's name has {} bytes, and the limit is {}", file, name.size(), kMaxTensorNameBytes);
    }
    read_entry(entry, tensors.emplace_back(Tensor{.name = std::string(name), .file = file}), offsets);
    extents.push_back({offsets[0], offsets[1], extents.size()});
  }
  place_tensors(extents, content.subspan(8 + header.size()), tensors);
  return tensors;
}

ShardIndex parse_shard_index(std::string_view text, std::string_view file) {
  dom::parser parser;
  dom::object map;
  if (parse_object(parser, text, file)["weight_map"].get(map) != SUCCESS) {
    fail("{} has no weight_map. {}", file, kDownloadAgain);
  }
  ShardIndex shards;
  for (const auto& [name, value] : map) {
    std::string_view shard;
    if (value.get(shard) != SUCCESS) fail("{}: the entry for {} must be a file name", file, printable(name));
    if ((shards.empty() || shards.back().second != shard) && !stays_in_folder(shard)) {
      fail("{} places {} in '{}', which is outside the model's folder", file, printable(name), printable(shard));
    }
    shards.emplace_back(name, shard);
  }
  return shards;
}

}  // namespace nibble
