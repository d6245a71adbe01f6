#include "engine/ranks/rank.h"

#include <algorithm>

#include "backend/self_test.h"
#include "base/log/log.h"
#include "base/numbers.h"
#include "engine/ranks/message.h"
#include "plan/lowering.h"

namespace nibble {
namespace {

// A message's last byte.
constexpr std::byte kStep{0};
constexpr std::byte kSampling{1};

void send(Communicator& comm, Bytes message, std::byte kind) {
  message.push_back(kind);
  comm.all_gather(message);
}

}  // namespace

Rank::Rank(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options, const RankInfo& info)
    : plan_(plan),
      comm_(info.comm),
      pool_(info.threads),
      backend_(open_backend(placement.device, {.precision = placement.precision,
                                               .pool = &pool_,
                                               .comm = comm_,
                                               .gpu = placement.gpu_of(info.local_rank),
                                               .graphs = placement.graphs})) {
  // Vulkan's drivers are many, and each compiles the shaders itself.
  if (placement.device == DeviceKind::vulkan) {
    run_short_self_test(placement.device, placement.gpu_of(info.local_rank), placement.precision);
  }
  Findings findings;
  const Terms terms = agree(placement, options, info);
  memory_ = plan_memory(plan, backend_->costs(), terms.budget, terms.options, findings);
  if (index() == 0) {
    findings.throw_problems();
    for (const Finding& note : findings.notes.items()) log_warning("{}", note.text());
  }
  if (findings.ok()) load(placement.precision);
  if (comm_ != nullptr) comm_->all_gather({});  // so that a failure anywhere is known before any request
  findings.throw_problems();
}

// Ranks must hold the same pages, though their machines and environments may differ. So all follow rank 0's options,
// within the poorest one's budget.
Rank::Terms Rank::agree(const Placement& placement, const MemoryOptions& options, const RankInfo& info) {
  if (comm_ != nullptr) comm_->all_gather({});  // ranks on one GPU have all opened it
  Terms terms{memory_budget(placement, backend_->memory(), host_memory(), info.local_rank, info.local_ranks), options,
              plan_.fingerprint, placement.precision};
  if (comm_ == nullptr) return terms;
  const std::vector<Bytes> all = comm_->all_gather(std::as_bytes(std::span(&terms, 1)));
  terms = load_unaligned<Terms>(all.front().data());
  for (size_t rank = 1; rank < all.size(); ++rank) {
    const auto theirs = load_unaligned<Terms>(all[rank].data());
    if (theirs.fingerprint != terms.fingerprint || theirs.precision != terms.precision ||
        theirs.budget.gpu != terms.budget.gpu) {
      fail("ranks 0 and {} differ in their checkpoints, flags or kinds of device. Give every rank the same", rank);
    }
    terms.budget.bytes = std::min(terms.budget.bytes, theirs.budget.bytes);
  }
  return terms;
}

void Rank::load(Precision precision) {
  const DeviceCosts& costs = backend_->costs();
  if (index() == 0 && memory_.tower.max_tokens != 0) tower_.emplace(*plan_.tower, memory_.tower, *backend_, pool_);
  Program program = lower(plan_, {index(), &costs, memory_.limits.context, precision == Precision::fast});
  weights_.emplace(plan_, index(), program, *backend_, pool_);
  backend_->allocate_pool(memory_.layout.place(program.caches, costs, memory_.pages, program.state));
  layer_outputs_ = program.layer_outputs;
  executable_ = backend_->compile(std::move(program), weights_->matrices(), memory_.limits);
}

std::vector<float> Rank::read_layer_outputs() {
  const StackSpec& stack = plan_.spec->decoder;
  return executable_->read(layer_outputs_, static_cast<int>(stack.layers.size()) * stack.hidden);
}

void Rank::forward(const Step& step) {
  if (comm_ != nullptr) send(*comm_, serialize(step), kStep);
  executable_->forward(step);
}

void Rank::sample(const Sampling& sampling) {
  // Only this rank chooses tokens, so the others need no edits or masks.
  if (comm_ != nullptr) send(*comm_, serialize(Sampling{sampling.rows}), kSampling);
  executable_->sample(sampling);
}

// Until a message is empty.
void Rank::follow() {
  for (Bytes message; !(message = std::move(comm_->all_gather({}).front())).empty();) {
    if (message.back() == kStep) {
      executable_->forward(deserialize<Step>(message));
    } else {
      executable_->sample(deserialize<Sampling>(message));
    }
  }
}

void Rank::dismiss() {
  if (comm_ != nullptr) comm_->all_gather({});
}

}  // namespace nibble
