#include "engine/ranks/weights.h"

#include <algorithm>
#include <cstring>
#include <iterator>

#include "quant/encoding_choice.h"
#include "quant/random_source.h"
#include "quant/repacker.h"

namespace nibble {
namespace {

// Bounds what the sources of one batch hold beside the files.
constexpr int64_t kBatchWeights = int64_t{2} << 30;

// Costs what the stored rotation would.
Rotation stand_in(const Axis& axis) {
  Rotation rotation{axis.rotation_size, nullptr, axis.before, axis.after};
  if (!axis.rotation_matrix) return rotation;
  const auto size = static_cast<size_t>(axis.rotation_size);
  std::vector<float> identity(size * size);
  for (size_t i = 0; i < size; ++i) identity[i * size + i] = 1;
  rotation.matrix = std::make_shared<const std::vector<float>>(std::move(identity));
  return rotation;
}

}  // namespace

struct Weights::Job {
  MatrixId id = kAbsent;
  int64_t copy = 0;
  std::unique_ptr<MatrixSource> source;
  std::vector<float> bias;
  std::unique_ptr<const Transforms> transforms;
};

Weights::Weights(const LoadPlan& plan, int rank, Backend& backend, ThreadPool& pool)
    : plan_(plan), shard_(plan.shards[rank]), encodings_(plan.spec->matrices.size()) {
  const DecoderSpec& spec = *plan.spec;
  const bool shares_head = plan.binding->head_is_embedding || head_repeats_embedding();
  std::vector<Job> jobs;
  int64_t pending = 0;
  for (MatrixId id = 0; id < std::ssize(spec.matrices); ++id) {
    const MatrixSpec& matrix = spec.matrices[id];
    matrices_.emplace_back(matrix.copies);
    if (id == spec.head && shares_head) continue;
    if (pending >= kBatchWeights && matrix.layer != spec.matrices[id - 1].layer) {
      load(jobs, backend, pool);
      pending = 0;
    }
    std::ranges::move(jobs_for(id), std::back_inserter(jobs));
    pending += matrix.rows * matrix.cols * matrix.copies;
  }
  load(jobs, backend, pool);
  if (shares_head) {
    matrices_[spec.head] = matrices_[spec.embedding];
    encodings_[spec.head] = encodings_[spec.embedding];
  }
}

// Exporters often store a tied head a second time.
bool Weights::head_repeats_embedding() const {
  const DecoderSpec& spec = *plan_.spec;
  const QuantMatrix& head = plan_.binding->matrices[spec.head].front();
  const QuantMatrix& table = plan_.binding->matrices[spec.embedding].front();
  if (!spec.head_may_be_tied || plan_.options.random_weights || !head.dense() || !table.dense() || head.bias ||
      head.has_transforms() || head.codes.element != table.codes.element) {
    return false;
  }
  const Range bytes = shard_.matrices[spec.head].rows.times(head.codes.line_stride);
  const bool same = std::memcmp(head.codes.data + bytes.first, table.codes.data + bytes.first, bytes.count) == 0;
  MappedFile::evict({head.codes.data + bytes.first, static_cast<size_t>(bytes.count)});
  return same;
}

std::vector<Weights::Job> Weights::jobs_for(MatrixId id) const {
  std::vector<Job> jobs;
  const Range copies = shard_.matrices[id].copies;
  for (int64_t copy = copies.first; copy < copies.end(); ++copy) jobs.push_back({id, copy});
  return jobs;
}

void Weights::prepare(Job& job, int column_multiple) const {
  const QuantMatrix matrix = shard_.matrices[job.id].cut(plan_.binding->matrices[job.id][job.copy]);
  Transforms transforms;
  if (plan_.options.random_weights) {
    const auto seed = static_cast<uint64_t>(int64_t{job.id} * kMaxExperts + job.copy);
    job.source = std::make_unique<RandomSource>(planned_encoding(matrix, column_multiple), seed);
    transforms = {.input = stand_in(matrix.cols), .output = stand_in(matrix.rows)};
  } else {
    auto repacker = std::make_unique<Repacker>(matrix, column_multiple);
    job.bias = repacker->values().bias();
    transforms = repacker->values().transforms();
    job.source = std::move(repacker);
  }
  if (transforms.changes_input() || transforms.output) {
    job.transforms = std::make_unique<const Transforms>(std::move(transforms));
  }
}

void Weights::load(std::vector<Job>& jobs, Backend& backend, ThreadPool& pool) {
  const int column_multiple = backend.costs().column_multiple();
  pool.for_each(std::ssize(jobs), [&](int64_t index, int /*thread*/) { prepare(jobs[index], column_multiple); });
  std::vector<MatrixLoad> loads;
  loads.reserve(jobs.size());
  for (const Job& job : jobs) loads.push_back({job.source.get(), job.bias, job.transforms.get()});
  const std::vector<const Matrix*> loaded = backend.load_matrices(loads);
  for (size_t index = 0; index < jobs.size(); ++index) {
    Job& job = jobs[index];
    matrices_[job.id][job.copy] = loaded[index];
    encodings_[job.id].push_back(job.source->encoding());
    if (job.transforms) transforms_.push_back(std::move(job.transforms));
  }
  jobs.clear();
}

std::vector<float> Weights::read_vector(VectorId id) const {
  const VectorSpec& spec = plan_.spec->vectors[id];
  std::vector<float> values = plan_.options.random_weights ? std::vector<float>(spec.size, 1 - spec.offset)
                                                           : read_finite(plan_.binding->vectors[id], {0, spec.size});
  for (float& value : values) value = (value + spec.offset) * spec.factor;
  return values;
}

CacheScales Weights::read_cache_scales(int layer) const {
  if (plan_.options.random_weights) return {};
  const KvScaleTensors& tensors = plan_.binding->kv_scales[layer];
  return {read_kv_scale(tensors.key), read_kv_scale(tensors.value)};
}

}  // namespace nibble
