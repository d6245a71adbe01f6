#include "engine/ranks/rank.h"

#include <algorithm>

#include "backend/self_test.h"
#include "base/log/log.h"
#include "base/numbers.h"
#include "engine/ranks/message.h"

namespace nibble {

Rank::Rank(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options, const RankInfo& info)
    : plan_(plan),
      grid_(grid_of(plan, placement)),
      world_(info.comm),
      placement_(placement.of_stage(stage_)),
      stage_comm_(grid_.stages > 1 && grid_.stage_ranks > 1 ? world_->split(grid_.stage_ranks) : nullptr),
      comm_(grid_.stages > 1 ? stage_comm_.get() : world_),
      pool_(info.threads),
      backend_(open_backend(placement_.device, {.precision = placement.precision,
                                                .pool = &pool_,
                                                .comm = comm_,
                                                .gpu = placement_.gpu_of(info.local_rank),
                                                .graphs = placement.graphs})) {
  // Vulkan's drivers are many, and each compiles the shaders itself.
  if (placement_.device == DeviceKind::vulkan) {
    run_short_self_test(placement.device, placement.gpu_of(info.local_rank), placement.precision);
  }
  Findings findings;
  MemoryOptions agreed = options;
  const std::vector<StageBudget> stages = agree(agreed, info);
  memory_ = plan_placed(plan, placement, stages, agreed, findings);
  if (leads()) {
    findings.throw_problems();
    for (const Finding& note : findings.notes.items()) log_warning("{}", note.text());
  }
  if (findings.ok()) load(options.expert_cache.synthetic_repeats);
  if (world_ != nullptr) world_->all_gather({});  // so that a failure anywhere is known before any request
  findings.throw_problems();
}

// Ranks must hold the same pages, though their machines and environments may differ. So all follow rank 0's options,
// each stage within its poorest rank's budget.
std::vector<StageBudget> Rank::agree(MemoryOptions& options, const RankInfo& info) {
  if (world_ != nullptr) world_->all_gather({});  // ranks on one GPU have all opened it
  const MemoryBudget budget =
      memory_budget(placement_, backend_->memory(), host_memory(), info.local_rank, info.local_ranks);
  const Terms own{{placement_.device, budget}, options, plan_.fingerprint, placement_.precision};
  if (world_ == nullptr) return {own.stage};
  const std::vector<Bytes> all = world_->all_gather(std::as_bytes(std::span(&own, 1)));
  const auto leader = load_unaligned<Terms>(all.front().data());
  options = leader.options;
  std::vector<StageBudget> stages(grid_.stages);
  for (int rank = 0; rank < grid_.size(); ++rank) {
    const auto theirs = load_unaligned<Terms>(all[rank].data());
    const int stage = grid_.stage_of(rank);
    if (theirs.fingerprint != leader.fingerprint || theirs.precision != leader.precision ||
        (theirs.stage.budget.gpu != leader.stage.budget.gpu && stage >= placement_.host_stages())) {
      fail("ranks 0 and {} differ in their checkpoints, flags or kinds of device. Give every rank the same", rank);
    }
    if (rank == grid_.rank_at(stage, 0)) stages[stage] = theirs.stage;
    stages[stage].budget.bytes = std::min(stages[stage].budget.bytes, theirs.stage.budget.bytes);
  }
  return stages;
}

void Rank::load(float synthetic_repeats) {
  const DeviceCosts& costs = backend_->costs();
  if (leads() && memory_.tower.max_tokens != 0) tower_.emplace(*plan_.tower, memory_.tower, *backend_, pool_);
  const StagePlan& stage = memory_.stages[stage_];
  const bool fast = placement_.precision == Precision::fast;
  StageProgram part = lower_stage(plan_, {index(), &costs, memory_.limits.context, fast}, stage.stage);
  if (grid_.stages > 1) link_.emplace(*world_, grid_, part);
  Program& program = part.program;
  const RankMemory& own = memory_.ranks[stage_ * grid_.stage_ranks + index()];
  move_experts_to_host(program, costs, own.host_experts.bytes);
  program.expert_cache = {own.expert_cache, synthetic_repeats};
  weights_.emplace(plan_, index(), program, *backend_, pool_);
  backend_->allocate_pool(stage.layout.place(program.caches, costs, memory_.pages, program.state));
  if (memory_.host_pages != 0) backend_->allocate_host_pages(memory_.host_pages);
  layer_outputs_ = program.layer_outputs;
  if (plan_.adapters.slots != 0) adapters_.emplace(plan_, program, costs, pool_);
  executable_ = backend_->compile(std::move(program), weights_->matrices(), memory_.limits);
  if (adapters_) executable_->reserve_adapters(adapters_->layout());
}

std::vector<float> Rank::read_layer_outputs() {
  const StackSpec& stack = plan_.spec->decoder;
  return executable_->read(layer_outputs_, static_cast<int>(stack.layers.size()) * stack.hidden);
}

void Rank::start(const Step& step) {
  if (link_) link_->start(step);
}

void Rank::forward(const Step& step) {
  // The activations come first, as only the wait for those is told why another stage has failed.
  if (link_ && step.pass == Pass::model) link_->take(*executable_);
  if (comm_ != nullptr) comm_->all_gather(marked(serialize(step), MessageKind::step));
  executable_->forward(step);
  if (!link_ || step.pass != Pass::draft) return;
  link_->note_unstarted(step);
  // The first stage needs the drafts from the host too, and a GPU has them there once it has given an output.
  if (executable_->asynchronous()) {
    executable_->sample({});
    executable_->output();
  }
}

// On the other ranks.
void Rank::run(const Step& step) {
  const bool staged = link_ && step.pass == Pass::model;
  if (staged) link_->take(*executable_);
  executable_->forward(step);
  if (staged) link_->give(*executable_);
}

void Rank::sample(const Sampling& sampling) {
  // Only this rank chooses tokens, so the others need no edits or masks.
  if (comm_ != nullptr) comm_->all_gather(marked(serialize(Sampling{sampling.rows}), MessageKind::sampling));
  executable_->sample(sampling);
}

void Rank::load_adapter(int slot, const Adapter& adapter) {
  const Bytes notice = marked({}, MessageKind::adapter);
  if (link_) link_->send_to_earlier_stages(notice);
  if (comm_ != nullptr) comm_->all_gather(notice);
  if (world_ != nullptr) RankAdapters::send(slot, adapter, *world_);
  adapters_->load(slot, adapter, *executable_);
}

void Rank::follow() {
  const auto next = [&] {
    return stage_ == grid_.stages - 1 ? std::move(comm_->all_gather({}).front()) : world_->receive(0);
  };
  for (Bytes message; !(message = next()).empty();) {
    switch (kind_of(message)) {
      case MessageKind::step: run(deserialize<Step>(message)); break;
      case MessageKind::sampling: executable_->sample(deserialize<Sampling>(message)); break;
      case MessageKind::adapter: adapters_->receive(*world_, *executable_); break;
    }
  }
}

void Rank::dismiss() {
  if (link_) link_->dismiss();
  if (comm_ != nullptr) comm_->all_gather({});
}

}  // namespace nibble
