#include "plan/tower/tower_lowering.h"

#include <algorithm>
#include <utility>

#include "plan/stack_lowering.h"

namespace nibble {

class TowerLowering {
 public:
  TowerLowering(const LoadPlan& plan, const DeviceCosts& costs)
      : spec_(*plan.spec), own_(plan, {.costs = &costs}, making_) {}

  TowerProgram finish() {
    const BufferRef pixels = own_.buffer(BufferRole::taps, spec_.matrices[stack_.embedding].cols);
    const BufferRef positions = own_.buffer(BufferRole::state, stack_.hidden);
    own_.add(AddOp{.input = positions, .width = stack_.hidden, .output = own_.residual(), .accumulate = false});
    own_.project(pixels, std::nullopt, {stack_.embedding}, own_.residual(), true);
    if (tower_.first_norm) own_.layer_norm(*tower_.first_norm);
    for (const LayerSpec& layer : stack_.layers) {
      for (const BlockSpec& block : layer) {
        if (const auto* attention = std::get_if<AttentionSpec>(&block.body)) {
          attend(block, *attention);
        } else {
          run_mlp(block, std::get<MlpSpec>(block.body));
        }
      }
    }
    if (tower_.last_norm) own_.layer_norm(*tower_.last_norm);
    making_.ops = &making_.program.merge_ops;
    const BufferRef embeddings = project_tokens();
    return {std::move(making_.program), pixels, positions, embeddings};
  }

 private:
  int rows_of(MatrixId id) const { return static_cast<int>(spec_.matrices[id].rows); }
  int cols_of(MatrixId id) const { return static_cast<int>(spec_.matrices[id].cols); }
  bool clips() const { return !tower_.clips.empty(); }

  // Products apply an RMSNorm themselves, unless their inputs are to be clipped.
  BufferRef open(const BlockSpec& block) {
    if (!block.layer_norm && !clips()) return own_.residual();
    const BufferRef normed = own_.buffer(BufferRole::branch, stack_.hidden);
    own_.add(AddOp{own_.residual(), stack_.hidden, own_.norm(block.norm), stack_.hidden, normed, false});
    if (const std::optional<LayerNormSpec>& norm = block.layer_norm) {
      own_.add(LayerNormOp{normed, stack_.hidden, {own_.vector(norm->weight), norm->epsilon}, own_.vector(norm->bias)});
    }
    return normed;
  }

  void close(const BlockSpec& block, BufferRef input, MatrixId id) {
    if (!clips()) return own_.close(block, input, id);
    const BufferRef branch = own_.buffer(BufferRole::branch, stack_.hidden);
    project_clipped(input, id, branch);
    own_.join(block, branch);
  }

  void project_clipped(BufferRef input, MatrixId id, BufferRef output, int first_output = 0) {
    const ClipSpec& clip = *std::ranges::find(tower_.clips, id, &ClipSpec::matrix);
    const BufferRef clipped = own_.buffer(BufferRole::hidden, cols_of(id));
    const BufferRef product = own_.buffer(BufferRole::layer_work, rows_of(id));
    own_.add(RescaleOp{input, cols_of(id), clipped, 0, own_.vector(clip.input_min), own_.vector(clip.input_max)});
    own_.project(clipped, std::nullopt, {id}, product);
    own_.add(RescaleOp{product, rows_of(id), output, first_output, own_.vector(clip.output_min),
                       own_.vector(clip.output_max)});
  }

  void attend(const BlockSpec& block, const AttentionSpec& attention) {
    const AttentionOp op = own_.attention_op(attention);
    const BufferRef input = open(block);
    if (clips()) {
      for (int first = 0; const MatrixId id : {attention.q, attention.k, attention.v}) {
        project_clipped(input, id, op.projected, first);
        first += rows_of(id);
      }
    } else {
      own_.project(input, block.norm, {attention.q, attention.k, attention.v}, op.projected);
    }
    own_.add(op);
    close(block, op.output, attention.output);
  }

  void run_mlp(const BlockSpec& block, const MlpSpec& mlp) {
    const BufferRef input = open(block);
    const int width = rows_of(mlp.up);
    const BufferRef hidden = own_.buffer(clips() ? BufferRole::gates : BufferRole::hidden, width);
    if (clips()) {
      const BufferRef values = own_.buffer(BufferRole::layer_work, width);
      project_clipped(input, mlp.gate, hidden);
      project_clipped(input, mlp.up, values);
      own_.add(ModulateOp{hidden, width, mlp.activation, values});
    } else {
      own_.add(
          GatedOp{input, own_.norm(block.norm), own_.matrix(mlp.gate), own_.matrix(mlp.up), mlp.activation, hidden});
    }
    close(block, hidden, mlp.down);
  }

  BufferRef project_tokens() {
    const int patches = tower_.images.merge * tower_.images.merge;
    const auto token_buffer = [&](int width, bool float32) {
      making_.program.buffers.push_back({width, float32, patches});
      return static_cast<BufferRef>(making_.program.buffers.size()) - 1;
    };
    BufferRef rows = token_buffer(cols_of(tower_.projector.front().matrix), true);
    own_.add(MergeOp{own_.residual(), stack_.hidden, patches, tower_.pooling_factor, rows});
    if (tower_.pooled_mean != kAbsent) {
      own_.add(RescaleOp{.input = rows,
                         .width = stack_.hidden,
                         .output = rows,
                         .offsets = own_.vector(tower_.pooled_mean),
                         .factors = own_.vector(tower_.pooled_scale)});
    }
    std::optional<Norm> norm = own_.norm(stack_.final_norm);
    for (const auto& [id, activation] : tower_.projector) {
      const BufferRef input = std::exchange(rows, token_buffer(rows_of(id), !activation));
      own_.add(activation ? Op(GatedOp{input, norm, kAbsent, own_.matrix(id), *activation, rows})
                          : Op(ProjectOp{input, norm, {own_.matrix(id)}, rows}));
      norm.reset();
    }
    return rows;
  }

  const ModelSpec& spec_;
  const StackSpec& stack_ = spec_.decoder;
  const TowerSpec& tower_ = *spec_.tower;
  ProgramInMaking making_;
  StackLowering own_;
};

TowerProgram lower_tower(const LoadPlan& tower, const DeviceCosts& costs) {
  return TowerLowering(tower, costs).finish();
}

}  // namespace nibble
