#include "backend/cuda/ops/mixers.h"

#include "backend/cuda/kernels/attention/latent.h"
#include "backend/cuda/kernels/recurrent/chunk_layout.h"
#include "backend/cuda/kernels/recurrent/recurrent.h"

namespace nibble::cuda {

Mixers::Mixers(Gpu& gpu, Precision precision, const Program& program, const Storage& storage, const Matmul& matmul,
               const ScratchSizes& sizes)
    : gpu_(gpu),
      plain_(precision == Precision::float32),
      storage_(storage),
      matmul_(matmul),
      scratch_(gpu, sizes.mixer) {
  for (const LatentAttentionOp* latent : program.all<LatentAttentionOp>()) {
    std::vector<MatrixView> views;
    for (const std::vector<MatrixRef>* matrices : {&latent->key_ups, &latent->value_ups}) {
      for (const MatrixRef matrix : *matrices) views.push_back(storage.matrices[matrix]->view);
    }
    head_matrices_[latent] = gpu.upload<MatrixView>(views);
  }
}

void Mixers::run(const AttentionOp& op, const StepView& step) {
  const Attention attention{
      .math = op.math,
      .step = step,
      .cache = storage_.caches[op.cache],
      .projected = storage_.buffers[op.projected],
      .q_norm = storage_.norm(op.q_norm),
      .k_norm = storage_.norm(op.k_norm),
      .v_norm = storage_.norm(op.v_norm),
      .frequencies = storage_.values(op.frequencies),
      .sinks = storage_.values(op.sinks),
      .queries = matmul_.activations(scratch_, step.rows, op.math.q_heads * head_stride(op.math.head_dim)),
      .output = storage_.buffers[op.output]};
  Launcher& launcher = gpu_.launcher();
  const bool prepares_all = plain_ || step.width > 1 || op.math.q_heads == 0;
  if (prepares_all || step.prompts != 0) prepare_heads(launcher, attention, prepares_all);
  if (op.math.q_heads == 0) return;
  if (plain_) return attend_plain(launcher, attention);
  if (step.decoding != 0) {
    (step.width > 1 ? attend_verify : attend_decode)(launcher, attention, matmul_.partial_sums());
  }
  if (step.prompts != 0 && !attend_prefill_wgmma(launcher, attention, matmul_.partial_sums().counters)) {
    attend_prefill(launcher, attention);
  }
}

void Mixers::run(const LatentAttentionOp& op, const StepView& step) {
  const int stride = head_stride(op.math.cached_dim());
  const Rows absorbed = matmul_.activations(scratch_, step.rows, op.math.heads * stride);
  const MatrixView* matrices = head_matrices_.at(&op);
  const LatentAttention latent{.math = op.math,
                               .core = {.math = {op.math.heads, 1, stride, op.math.score_scale},
                                        .step = step,
                                        .cache = storage_.caches[op.cache],
                                        .k_norm = storage_.norm(op.norm),
                                        .frequencies = storage_.values(op.frequencies),
                                        .queries = absorbed,
                                        .output = absorbed},
                               .queries = storage_.buffers[op.queries],
                               .latents = storage_.buffers[op.latents].from_column(op.first_latent),
                               .key_ups = matrices,
                               .value_ups = matrices + op.math.heads,
                               .output = storage_.buffers[op.output]};
  Launcher& launcher = gpu_.launcher();
  absorb_queries(launcher, latent);
  if (!plain_) return attend_latent(launcher, latent, matmul_.partial_sums());
  attend_plain(launcher, latent.core);
  expand_outputs(launcher, latent);
}

void Mixers::run(const RecurrentOp& op, const StepView& step) {
  const Recurrent recurrent{.math = op.math,
                            .step = step,
                            .projected = storage_.buffers[op.projected],
                            .gates = storage_.buffers[op.gates],
                            .filters = storage_.values(op.filters),
                            .filter_bias = storage_.values(op.filter_bias),
                            .log_rates = storage_.values(op.log_rates),
                            .step_bias = storage_.values(op.step_bias),
                            .skips = storage_.values(op.skips),
                            .norm = storage_.norm(op.norm),
                            .pool = storage_.pool,
                            .pool_shape = storage_.pool_shape,
                            .first_table = storage_.first_state_table,
                            .first_block = op.first_block,
                            .output = storage_.buffers[op.output]};
  Launcher& launcher = gpu_.launcher();
  recur_by_token(launcher, recurrent, plain_);
  if (!plain_ && step.prompts != 0) {
    const int chunks = ChunkLayout::chunks_for(step.prompt_rows, step.prompts);
    recur_by_chunk(launcher, recurrent, scratch_.take(chunks * ChunkLayout(op.math).bytes));
  }
  save_histories(launcher, recurrent);
}

}  // namespace nibble::cuda
