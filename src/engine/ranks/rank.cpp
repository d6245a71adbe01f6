#include "engine/ranks/rank.h"

#include <algorithm>
#include <cstring>

#include "base/log.h"
#include "base/numbers.h"
#include "engine/step_message.h"

namespace nibble {

Rank::Rank(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options, const RankInfo& seat)
    : plan_(plan),
      comm_(seat.comm),
      pool_(seat.threads),
      backend_(open_backend(placement.device, {.precision = placement.precision,
                                               .pool = &pool_,
                                               .comm = comm_,
                                               .gpu = placement.gpu_of(seat.local_rank),
                                               .graphs = placement.graphs})) {
  Findings findings;
  const Terms terms = agree(placement, options, seat);
  memory_ = plan_memory(plan, backend_->costs(), terms.budget, terms.options, findings);
  if (index() == 0) {
    findings.throw_problems();
    for (const Finding& note : findings.notes.items()) log_warning("{}", note.text());
  }
  if (findings.ok()) decoder_.emplace(plan, memory_, index(), placement.precision, *backend_, pool_);
  if (comm_ != nullptr) comm_->all_gather({});  // so that a failure anywhere is known before any request
  findings.throw_problems();
}

// Ranks must hold the same pages, though their machines and environments may differ. So all follow rank 0's options,
// within the poorest one's budget.
Rank::Terms Rank::agree(const Placement& placement, const MemoryOptions& options, const RankInfo& seat) {
  if (comm_ != nullptr) comm_->all_gather({});  // ranks on one GPU have all opened it
  Terms terms{memory_budget(placement, backend_->memory(), seat.local_rank, seat.local_ranks), options,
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

void Rank::start(const Step& step, bool with_logits) {
  with_logits_ = with_logits;
  if (comm_ != nullptr) {
    const std::vector<int32_t> message = encode_step(step, with_logits);
    comm_->all_gather(std::as_bytes(std::span(message)));
  }
  decoder_->run(step);
}

StepOutput Rank::finish() {
  const std::span<const BestToken> best = backend_->best_tokens();
  const std::span<const float> logits = with_logits_ ? backend_->all_logits() : std::span<const float>();
  if (comm_ == nullptr) return {best, logits};
  const std::vector<Bytes> best_parts = comm_->gather(std::as_bytes(best));
  const std::vector<Bytes> logit_parts = with_logits_ ? comm_->gather(std::as_bytes(logits)) : std::vector<Bytes>();
  if (index() != 0) return {};
  join_best(best_parts);
  join_logits(logit_parts);
  return {best_, logits_};
}

void Rank::join_best(const std::vector<Bytes>& parts) {
  best_.resize(parts.front().size() / sizeof(BestToken));
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    const auto first_token = static_cast<int32_t>(plan_.shards[rank].matrices[plan_.spec->head].rows.first);
    for (size_t row = 0; row < best_.size(); ++row) {
      const auto theirs = load_unaligned<BestToken>(parts[rank].data() + row * sizeof(BestToken));
      if (rank == 0 || theirs.token == kNonFiniteLogits) {
        best_[row] = theirs;
      } else if (best_[row].token != kNonFiniteLogits && theirs.logit > best_[row].logit) {
        best_[row] = {first_token + theirs.token, theirs.logit};
      }
    }
  }
}

void Rank::join_logits(const std::vector<Bytes>& parts) {
  const auto vocab = static_cast<size_t>(plan_.spec->vocab);
  logits_.resize(parts.empty() ? 0 : best_.size() * vocab);
  for (size_t rank = 0; rank < parts.size(); ++rank) {
    const Range tokens = plan_.shards[rank].matrices[plan_.spec->head].rows;
    const size_t bytes = tokens.count * sizeof(float);
    for (size_t row = 0; row < best_.size(); ++row) {
      std::memcpy(&logits_[row * vocab + tokens.first], &parts[rank][row * bytes], bytes);
    }
  }
}

void Rank::follow() {
  for (Bytes message; !(message = std::move(comm_->all_gather({}).front())).empty();) {
    const ReceivedStep received(message);
    with_logits_ = received.with_logits();
    decoder_->run(received.step());
    finish();
  }
}

void Rank::dismiss() {
  if (comm_ != nullptr) comm_->all_gather({});
}

}  // namespace nibble
