#include "plan/adapters/adapter.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "base/os/mapped_file.h"
#include "base/os/text_file.h"
#include "checkpoint/weight_files.h"

namespace nibble {
namespace {

uint64_t next_id() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

AdapterFiles AdapterFiles::map(const std::filesystem::path& folder) {
  require_adapter(folder, list_folder(folder));
  const auto file = std::make_shared<const MappedFile>(folder / kAdapterWeights);
  return {read_text_file(folder / kAdapterConfig), file->bytes(), file};
}

AdapterFiles AdapterFiles::of(std::string config, std::vector<std::byte> weights) {
  const auto kept = std::make_shared<const std::vector<std::byte>>(std::move(weights));
  return {std::move(config), *kept, kept};
}

Adapter::Adapter(std::string name, AdapterFiles files, const ModelSpec& base, std::string_view prefix,
                 Findings& findings)
    : name_(std::move(name)), id_(next_id()), files_(std::move(files)), pairs_(base.matrices.size()) {
  const LoraConfig config(Config::parse(files_.config, kAdapterConfig), findings);
  tensors_ = parse_safetensors(files_.weights, kAdapterWeights);
  // A variant's own tensors would be no further news.
  if (findings.ok()) pairs_ = bind_lora(tensors_, config, base, prefix, findings);
}

void Adapter::read_values(Findings& findings) {
  AdapterFiles copy = AdapterFiles::of(files_.config, {files_.weights.begin(), files_.weights.end()});
  for (Tensor& tensor : tensors_) {
    tensor.bytes = copy.weights.subspan(tensor.bytes.data() - files_.weights.data(), tensor.bytes.size());
    if (!std::ranges::all_of(tensor.floats(), [](float value) { return std::isfinite(value); })) {
      findings.problems.add(fmt::format("{} holds values that are not finite. Its training diverged", tensor.name));
    }
  }
  files_ = std::move(copy);
}

const LoraPair* Adapter::pair(MatrixId id, int expert) const {
  return pairs_[id].empty() || pairs_[id][expert].rank == 0 ? nullptr : &pairs_[id][expert];
}

int Adapter::rank(MatrixId id) const {
  return pairs_[id].empty() ? 0 : std::ranges::max(pairs_[id], {}, &LoraPair::rank).rank;
}

int Adapter::rank() const {
  int highest = 0;
  for (MatrixId id = 0; id < std::ssize(pairs_); ++id) highest = std::max(highest, rank(id));
  return highest;
}

int64_t Adapter::matrices() const {
  int64_t count = 0;
  for (const std::vector<LoraPair>& experts : pairs_) {
    count += std::ranges::count_if(experts, [](const LoraPair& own) { return own.rank != 0; });
  }
  return count;
}

}  // namespace nibble
