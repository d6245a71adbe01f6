#include "export/checkpoint_writer.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "base/error.h"
#include "base/numbers.h"
#include "base/os/mapped_file.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kMaxReservedHeaderBytes = 4 << 20;
constexpr size_t kPieceBytes = 64 << 20;
constexpr std::string_view kHeaderStart = R"({"__metadata__":{"format":"pt"})";

std::string last_error() { return std::generic_category().message(errno); }

// One file or folder. To sync its whole file system would wait for every other program's writes too.
bool sync_to_disk(const fs::path& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return false;
  const bool synced = fsync(file) == 0 || errno == EINVAL;  // some cannot sync a folder
  close(file);
  return synced;
}

// The old weights, their copies for other runtimes, and what describes them. An extra head or an adapter is none of
// these.
bool is_replaced(const fs::path& name) {
  constexpr std::array kNames = {"config.json",
                                 "quantize_config.json",
                                 "quant_config.json",
                                 "quantization_config.json",
                                 "hf_quant_config.json",
                                 "recipe.yaml",
                                 "nibble.json",
                                 "original",
                                 "onnx",
                                 "openvino",
                                 "coreml",
                                 "metal"};
  constexpr std::array kStarts = {"pytorch_model", "consolidated", "tf_model.", "flax_model.", "rust_model."};
  constexpr std::array kEndings = {".safetensors", ".index.json", ".gguf", ".onnx", ".onnx_data"};
  const std::string text = name.string();
  return std::ranges::count(kNames, text) != 0 ||
         std::ranges::any_of(kStarts, [&](const char* start) { return text.starts_with(start); }) ||
         (!name.has_parent_path() &&
          std::ranges::any_of(kEndings, [&](const char* ending) { return text.ends_with(ending); }));
}

}  // namespace

void require_new_folder(const fs::path& source, const fs::path& folder) {
  if (fs::exists(fs::symlink_status(folder))) {
    fail("{} exists, and nibble writes over nothing. Name a new folder", folder.string());
  }
  const fs::path own = fs::canonical(source);
  const fs::path wanted = fs::weakly_canonical(fs::absolute(folder));
  if (std::mismatch(own.begin(), own.end(), wanted.begin(), wanted.end()).first == own.end()) {
    fail("{} lies within the model's own folder, which nibble never changes", folder.string());
  }
}

CheckpointWriter::CheckpointWriter(const fs::path& source, const fs::path& folder, int64_t header_bytes,
                                   int64_t shard_bytes)
    : source_(fs::canonical(source)),
      folder_((fs::weakly_canonical(fs::absolute(folder)) / "").parent_path()),
      header_bytes_(round_up(std::min(header_bytes, kMaxReservedHeaderBytes), 64)),
      shard_bytes_(shard_bytes) {
  require_new_folder(source, folder);
  const fs::path partial = fmt::format("{}.partial-{}", folder_.string(), getpid());
  std::error_code error;
  if (!fs::create_directories(partial, error)) {
    fail("cannot create {}: {}", partial.string(), error ? error.message() : "it exists");
  }
  partial_ = partial;
}

CheckpointWriter::~CheckpointWriter() {
  std::error_code ignored;
  fs::remove_all(partial_, ignored);
}

void CheckpointWriter::require_written(const std::ostream& file) const {
  if (!file) fail("cannot write {}: {}", folder_.string(), last_error());
}

void CheckpointWriter::add(const std::string& name, DType dtype, const std::vector<int64_t>& shape,
                           std::span<const std::byte> bytes) {
  begin(name, dtype, shape, std::ssize(bytes));
  append(bytes);
}

void CheckpointWriter::begin(const std::string& name, DType dtype, const std::vector<int64_t>& shape, int64_t bytes) {
  const auto entry = [&] {
    const Json facts = {{"dtype", dtype_name(dtype)}, {"shape", shape}, {"data_offsets", {written_, written_ + bytes}}};
    return fmt::format(",{}:{}", Json(name).dump(), facts.dump());
  };
  if (written_ + bytes > shard_bytes_ || std::ssize(header_) + std::ssize(entry()) >= header_bytes_) {
    close_shard();
  }
  if (!file_.is_open()) {
    file_.open(shard_path(shards_.size()), std::ios::binary);
    file_.seekp(int64_t{sizeof(uint64_t)} + header_bytes_);
    shards_.emplace_back();
    header_ = kHeaderStart;
  }
  header_ += entry();
  shards_.back().push_back(name);
  written_ += bytes;
}

void CheckpointWriter::append(std::span<const std::byte> bytes) {
  for (size_t first = 0; first < bytes.size(); first += kPieceBytes) {
    const std::span<const std::byte> piece = bytes.subspan(first, std::min(kPieceBytes, bytes.size() - first));
    require_written(file_.write(reinterpret_cast<const char*>(piece.data()), std::ssize(piece)));
    MappedFile::evict(piece);
  }
}

void CheckpointWriter::add_floats(const std::string& name, DType dtype, const std::vector<int64_t>& shape,
                                  std::span<const float> values) {
  const auto add_as = [&](const auto& narrow) {
    std::vector<decltype(narrow(0.0F))> narrowed(values.size());
    std::ranges::transform(values, narrowed.begin(), narrow);
    add(name, dtype, shape, narrowed);
  };
  switch (dtype) {
    case DType::bf16: return add_as(float_to_bf16);
    case DType::f16: return add_as(float_to_f16);
    case DType::f8_e4m3: return add_as(float_to_e4m3);
    case DType::u8:
      return add_as([](float value) { return static_cast<uint8_t>(std::bit_cast<uint32_t>(value) >> 23); });
    default: return add(name, dtype, shape, std::as_bytes(values));
  }
}

// The format lets a header end in spaces.
void CheckpointWriter::close_shard() {
  if (!file_.is_open()) return;
  header_ += '}';
  header_.resize(header_bytes_, ' ');
  file_.seekp(0).write(reinterpret_cast<const char*>(&header_bytes_), sizeof(header_bytes_)) << header_;
  file_.close();
  require_written(file_);
  total_bytes_ += std::exchange(written_, 0);
}

void CheckpointWriter::name_shards() {
  if (shards_.size() == 1) return fs::rename(shard_path(0), partial_ / "model.safetensors");
  nlohmann::json files;  // which sorts its keys, and is quick with many
  for (size_t shard = 0; shard < shards_.size(); ++shard) {
    const std::string file = fmt::format("model-{:05}-of-{:05}.safetensors", shard + 1, shards_.size());
    fs::rename(shard_path(shard), partial_ / file);
    for (const std::string& name : shards_[shard]) files[name] = file;
  }
  std::ofstream index(partial_ / "model.safetensors.index.json");
  require_written(index << nlohmann::json{{"metadata", {{"total_size", total_bytes_}}}, {"weight_map", files}}.dump(2)
                        << std::endl);
}

void CheckpointWriter::copy_other_files() const {
  for (auto entry = fs::recursive_directory_iterator(source_, fs::directory_options::follow_directory_symlink);
       entry != fs::recursive_directory_iterator(); ++entry) {
    const fs::path name = entry->path().lexically_relative(source_);
    if (name.filename().string().starts_with('.') || is_replaced(name)) {
      entry.disable_recursion_pending();
    } else if (entry->is_regular_file()) {
      fs::create_directories((partial_ / name).parent_path());
      fs::copy_file(entry->path(), partial_ / name);
    }
  }
}

void CheckpointWriter::write_json(const std::string& name, const Json& document) const {
  std::ofstream file(partial_ / name);
  require_written(file << document.dump(2, ' ', false, Json::error_handler_t::replace) << std::endl);
}

int64_t CheckpointWriter::finish(const Json& config, const Json& record) {
  close_shard();
  name_shards();
  copy_other_files();
  write_json("nibble.json", record);
  write_json("config.json", config);
  // Some file systems say only now that they are full.
  bool synced = sync_to_disk(partial_);
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(partial_)) {
    synced = synced && sync_to_disk(entry.path());
  }
  // A rename replaces no folder but an empty one.
  if (!synced || std::rename(partial_.c_str(), folder_.c_str()) != 0) {
    fail("cannot write {}: {}", folder_.string(), last_error());
  }
  return total_bytes_;
}

}  // namespace nibble
