#include "engine/ranks/weights.h"

#include <algorithm>
#include <cstring>

#include "quant/encoding_choice.h"
#include "quant/sources/dense_source.h"
#include "quant/sources/random_source.h"
#include "quant/sources/rounded_source.h"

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
  ProgramMatrix* matrix = nullptr;
  const Matrix** loaded = nullptr;
  std::unique_ptr<MatrixSource> source;
  std::vector<float> bias;
  std::unique_ptr<const Transforms> transforms;
  bool may_quantize_input = false;
};

Weights::Weights(const LoadPlan& plan, int rank, Program& program, Backend& backend, ThreadPool& pool)
    : plan_(plan), shard_(plan.shards[rank]), matrices_(program.matrices.size()) {
  load_matrices(program, backend, pool);
  for (ProgramVector& vector : program.vectors) {
    if (vector.source != kAbsent) vector.values = read_vector(vector);
  }
  if (plan.options.random_weights) return;
  for (KvCache& cache : program.caches) {
    if (cache.layer == kAbsent) continue;
    cache.key_scale = read_kv_scale(plan.binding->kv_scales[cache.layer].key);
    cache.value_scale = read_kv_scale(plan.binding->kv_scales[cache.layer].value);
  }
}

void Weights::load_matrices(Program& program, Backend& backend, ThreadPool& pool) {
  const ModelSpec& spec = *plan_.spec;
  const auto find = [&](MatrixId id) {
    return std::ranges::find(program.matrices, std::pair(id, false),
                             [](const ProgramMatrix& matrix) { return std::pair(matrix.source, matrix.of_drafter); }) -
           program.matrices.begin();
  };
  const auto layer_of = [&](const ProgramMatrix& matrix) {
    return plan_of(matrix.of_drafter).spec->matrices[matrix.source].layer;
  };
  const bool has_both = std::max(find(spec.decoder.head), find(spec.decoder.embedding)) < std::ssize(matrices_);
  const int64_t repeated = has_both && head_repeats_embedding() ? find(spec.decoder.head) : kAbsent;
  std::vector<Job> jobs;
  int64_t pending = 0;
  for (MatrixRef ref = 0; ref < std::ssize(matrices_); ++ref) {
    ProgramMatrix& matrix = program.matrices[ref];
    if (ref == repeated) continue;
    if (pending >= kBatchWeights && layer_of(matrix) != layer_of(*jobs.back().matrix)) {
      load(jobs, backend, pool);
      pending = 0;
    }
    jobs.push_back({&matrix, &matrices_[ref]});
    pending += matrix.encoding.rows * matrix.encoding.cols;
  }
  load(jobs, backend, pool);
  if (repeated != kAbsent) matrices_[repeated] = matrices_[find(spec.decoder.embedding)];
}

// Exporters often store a tied head a second time.
bool Weights::head_repeats_embedding() const {
  const ModelSpec& spec = *plan_.spec;
  if (spec.decoder.pooler) return false;
  const QuantMatrix& head = plan_.binding->matrices[spec.decoder.head].front();
  const QuantMatrix& table = plan_.binding->matrices[spec.decoder.embedding].front();
  if (!spec.head_may_be_tied || plan_.options.random_weights || !head.dense() || !table.dense() || head.bias ||
      head.has_transforms() || head.codes.element != table.codes.element) {
    return false;
  }
  const Range bytes = shard_[spec.decoder.head].rows.times(head.codes.line_stride);
  const bool same = std::memcmp(head.codes.data + bytes.first, table.codes.data + bytes.first, bytes.count) == 0;
  MappedFile::evict({head.codes.data + bytes.first, static_cast<size_t>(bytes.count)});
  return same;
}

void Weights::prepare(Job& job, int column_multiple) const {
  const MatrixId id = job.matrix->source;
  const ProgramMatrix& part = *job.matrix;
  const QuantMatrix matrix =
      cut_matrix(plan_of(part.of_drafter).binding->matrices[id][part.expert], part.rows, part.cols);
  job.may_quantize_input = plan_.options.w8a8 && allows_w8a8(matrix);
  Transforms transforms;
  if (plan_.options.random_weights) {
    job.source = std::make_unique<RandomSource>(part.encoding, int64_t{id} * kMaxExperts + part.expert);
    if (part.has_transforms) transforms = {.input = stand_in(matrix.cols), .output = stand_in(matrix.rows)};
  } else if (part.form == MatrixForm::rounded) {
    auto rounded = std::make_unique<RoundedSource>(matrix, part.encoding);
    job.bias = rounded->values().bias();
    job.source = std::move(rounded);
  } else if (part.form != MatrixForm::packed) {
    job.source = std::make_unique<DenseSource>(matrix, part.encoding, part.form == MatrixForm::transposed);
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
  for (const Job& job : jobs) {
    loads.push_back({job.source.get(), job.bias, job.transforms.get(), job.may_quantize_input, job.matrix->in_host});
  }
  const std::vector<const Matrix*> loaded = backend.load_matrices(loads);
  for (size_t index = 0; index < jobs.size(); ++index) {
    Job& job = jobs[index];
    *job.loaded = loaded[index];
    job.matrix->encoding = job.source->encoding();
    if (job.transforms) transforms_.push_back(std::move(job.transforms));
  }
  jobs.clear();
}

std::vector<float> Weights::read_vector(const ProgramVector& vector) const {
  const LoadPlan& plan = plan_of(vector.of_drafter);
  const VectorSpec& spec = plan.spec->vectors[vector.source];
  std::vector<float> values;
  for (int tap = 0; tap < vector.taps; ++tap) {
    for (const Range part : vector.parts) {
      const Range own{part.first + tap, part.count / vector.taps};
      for (const float value : plan_.options.random_weights
                                   ? std::vector<float>(own.count, 1 - spec.offset)
                                   : read_finite(plan.binding->vectors[vector.source], own, vector.taps)) {
        values.push_back((value + spec.offset) * spec.factor);
      }
    }
  }
  return values;
}

}  // namespace nibble
