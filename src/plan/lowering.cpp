#include "plan/lowering.h"

#include "plan/stack_lowering.h"

namespace nibble {
namespace {

// A drafter's part in each pass. It starts in the model's own, which leaves it a state for every row.
class DrafterLowering {
 public:
  DrafterLowering(const LoadPlan& plan, const LoweringOptions& options, ProgramInMaking& making, StackLowering& target)
      : plan_(*plan.drafter),
        speculation_(plan.options.speculation),
        making_(making),
        target_(target),
        own_(plan_, options, making) {
    own_.draft_for(target);
  }

  // As the model's residual stream enters that layer, or leaves the last.
  void tap(int layer) {
    const int width = target_.stack().hidden;
    for (int index = 0; index < std::ssize(spec_.taps); ++index) {
      if (spec_.taps[index] != layer) continue;
      copy(target_.residual(), width, spec_.tap_norms.empty() ? std::nullopt : own_.norm(spec_.tap_norms[index]),
           own_.buffer(BufferRole::taps, std::ssize(spec_.taps) * width), index * width);
    }
  }

  // After the model's logits.
  void finish() {
    if (spec_.method == DraftMethod::draft_model) return add_draft_model();
    if (spec_.taps.empty()) {
      copy(target_.residual(), state_width_, target_.norm(target_.stack().final_norm), state());
    } else {
      own_.project(own_.buffer(BufferRole::taps, 0), spec_.taps_norm, {spec_.tap_projection}, state());
    }
    if (spec_.method == DraftMethod::dflash) return add_block_drafter();
    if (speculation_.shifts_tokens()) {
      making_.ops = &making_.program.follow_ops;
      own_.fill_cache(0, pair_token_and_state(false), true);
    }
    add_chain_drafter();
  }

 private:
  // It computes every row that the model does, for its cache's sake.
  void add_draft_model() {
    for (std::vector<Op>* ops : {&making_.program.ops, &making_.program.draft_ops}) {
      making_.ops = ops;
      own_.embed_tokens();
      run_layers();
    }
    add_draft();
  }

  // The context's keys and values come from the model's state alone.
  void add_block_drafter() {
    copy(state(), state_width_, own_.norm(spec_.state_norm), own_.residual());
    for (int layer = 0; layer < std::ssize(stack_.layers); ++layer) {
      own_.fill_cache(layer, own_.residual(), spec_.context_passes_norm);
    }
    making_.ops = &making_.program.draft_ops;
    embedder().look_up_tokens(own_.residual());
    run_layers();
    add_draft();
  }

  void add_chain_drafter() {
    making_.ops = &making_.program.draft_ops;
    const BufferRef input = pair_token_and_state(true);
    if (spec_.input_projection == kAbsent) {
      copy(state(), state_width_, spec_.normed_residual ? own_.norm(spec_.state_norm) : std::nullopt, own_.residual(),
           0, true);
    }
    run_layers(input);
    if (spec_.output_projection != kAbsent) {
      own_.project(own_.residual(), stack_.final_norm, {spec_.output_projection}, state());
    } else {
      copy(own_.residual(), state_width_, spec_.normed_output ? own_.norm(stack_.final_norm) : std::nullopt, state());
    }
    add_draft();
  }

  // Gives the first attention's input.
  BufferRef pair_token_and_state(bool gathered) {
    const int token_width = embedder().stack().hidden;
    const BufferRef pair = own_.buffer(BufferRole::taps, token_width + state_width_);
    const BufferRef embedding = own_.buffer(BufferRole::branch, token_width);
    embedder().look_up_tokens(embedding);
    copy(embedding, token_width, own_.norm(spec_.token_norm), pair);
    copy(state(), state_width_, own_.norm(spec_.state_norm), pair, token_width, gathered);
    if (spec_.input_projection == kAbsent) return pair;
    own_.project(pair, std::nullopt, {spec_.input_projection}, own_.residual());
    return own_.residual();
  }

  void run_layers(BufferRef first_input = kAbsent) {
    for (int layer = 0; layer < std::ssize(stack_.layers); ++layer) {
      own_.run_layer(layer, layer == 0 ? first_input : kAbsent);
    }
  }

  void add_draft() {
    LogitsOp logits = (stack_.head == kAbsent ? target_ : own_).logits(speculation_.head_codes);
    logits.norm = *own_.norm(stack_.final_norm);
    logits.cap = 0;  // which changes no order
    own_.add(DraftOp{logits, own_.vector(spec_.token_offsets)});
  }

  void copy(BufferRef from, int width, const std::optional<Norm>& norm, BufferRef to, int first = 0,
            bool gathered = false) {
    own_.add(AddOp{.input = from,
                   .width = width,
                   .norm = norm,
                   .norm_width = width,
                   .output = to,
                   .accumulate = false,
                   .first_output = first,
                   .gathered = gathered});
  }

  StackLowering& embedder() { return plan_.spec->matrices[stack_.embedding].copies == 0 ? target_ : own_; }
  BufferRef state() { return own_.buffer(BufferRole::state, state_width_); }

  const LoadPlan& plan_;
  const DrafterSpec& spec_ = *plan_.spec->drafter;
  const StackSpec& stack_ = plan_.spec->decoder;
  const Speculation& speculation_;
  ProgramInMaking& making_;
  StackLowering& target_;
  StackLowering own_;
  int state_width_ = spec_.taps.empty() ? target_.stack().hidden : stack_.hidden;
};

// All that the layers before a cut leave for those after it, and for a drafter.
std::vector<Handoff> handoffs_at(const LoadPlan& plan, StackLowering& model, int cut) {
  const StackSpec& stack = model.stack();
  const auto layers = static_cast<int>(stack.layers.size());
  std::vector<Handoff> handoffs = {{model.residual(), stack.hidden}};
  const auto add = [&](BufferRole role, int width) {
    if (width != 0) handoffs.push_back({model.buffer(role, width), width});
  };
  if (stack.layer_inputs && cut < layers) add(BufferRole::layer_inputs, stack.layer_inputs->width * layers);
  int taps = plan.options.keeps_layer_outputs ? cut : 0;
  for (int index = 0; plan.drafter && index < std::ssize(plan.drafter->spec->drafter->taps); ++index) {
    if (plan.drafter->spec->drafter->taps[index] < cut) taps = index + 1;
  }
  add(BufferRole::taps, taps * stack.hidden);
  return handoffs;
}

}  // namespace

Program lower(const LoadPlan& plan, const LoweringOptions& options) {
  return lower_stage(plan, options, whole_model(plan)).program;
}

StageProgram lower_stage(const LoadPlan& plan, const LoweringOptions& options, const Stage& stage) {
  ProgramInMaking making{.fp8_cache = plan.options.fp8_cache};
  size_t matrices = 0;
  for (const MatrixShard& part : plan.shards[options.rank]) matrices += part.copies.count;
  making.program.matrices.reserve(matrices);  // with experts, they can be hundreds of thousands
  StackLowering model(plan, options, making);
  std::optional<DrafterLowering> drafter;
  if (plan.drafter) drafter.emplace(plan, options, making, model);

  const StackSpec& stack = model.stack();
  const auto first = static_cast<int>(stage.layers.first);
  const auto end = static_cast<int>(stage.layers.end());
  const std::vector<Handoff> taken = stage.first ? std::vector<Handoff>() : handoffs_at(plan, model, first);
  if (plan.options.keeps_layer_outputs) {
    making.program.layer_outputs = model.buffer(BufferRole::taps, std::ssize(stack.layers) * stack.hidden);
  }
  if (stage.first) model.embed_tokens();
  for (int layer = first; layer < end; ++layer) {
    if (drafter) drafter->tap(layer);
    model.run_layer(layer);
    if (!plan.options.keeps_layer_outputs) continue;
    model.add(AddOp{.input = model.residual(),
                    .width = stack.hidden,
                    .output = making.program.layer_outputs,
                    .accumulate = false,
                    .first_output = layer * stack.hidden});
  }
  if (!stage.last) {
    const std::vector<Handoff> given = handoffs_at(plan, model, end);
    return {std::move(making.program), taken, given};
  }
  if (drafter) drafter->tap(end);
  if (stack.pooler) {
    model.pool(*stack.pooler);
  } else {
    model.add(model.logits());
  }
  if (drafter) drafter->finish();
  return {std::move(making.program), taken};
}

Program lower_layer(const LoadPlan& plan, const LoweringOptions& options, int layer) {
  ProgramInMaking making;
  StackLowering model(plan, options, making);
  if (layer == kAbsent) {
    model.embed_tokens();
  } else {
    model.run_layer(layer);
  }
  return std::move(making.program);
}

}  // namespace nibble
