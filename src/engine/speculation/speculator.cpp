#include "engine/speculation/speculator.h"

#include <algorithm>
#include <utility>

#include "base/log/log.h"
#include "base/numbers.h"
#include "engine/speculation/draft_steps.h"

namespace nibble {
namespace {

constexpr double kHopedAcceptance = 0.7;
// In drafts.
constexpr double kSequenceMemory = 24;
constexpr double kSharedMemory = 256;
constexpr int64_t kDraftsBeforeWarning = 48;

}  // namespace

Speculator::Speculator(Speculation speculation, ModelRunner& model, const Scheduler& scheduler, int vocab)
    : speculation_(std::move(speculation)),
      model_(model),
      scheduler_(scheduler),
      vocab_(vocab),
      corpus_(speculation_.corpus_tokens, speculation_.shortest_match),
      stats_{std::vector<int64_t>(speculation_.drafts), std::vector<int64_t>(speculation_.drafts)} {
  if (speculation_.corpus_tokens != 0) salt_hasher_.emplace();
}

// A recurrent model lags by the drafts that were last accepted.
bool Speculator::decodes(const Sequence& sequence) const {
  return sequence.running && !sequence.sits_out() && sequence.length() > sequence.prompt_length() &&
         sequence.length() - sequence.computed <= speculation_.drafts + 1;
}

int Speculator::drafts_for(const Sequence& sequence) const {
  const int room = sequence.request().max_tokens - sequence.generated() - sequence.uncommitted - 1;
  if (speculation_.looks_up()) return std::min(room, static_cast<int>(sequence.drafting.proposal.size()));
  return sequence.uncommitted > 0 || sequence.drafting.state_row != kAbsent ? room : 0;
}

int Speculator::choose() {
  if (!speculation_) return 0;
  offers_.clear();
  int64_t tokens = 0;
  int rows = 0;
  for (const std::shared_ptr<Sequence>& sequence : scheduler_.sequences()) {
    if (!decodes(*sequence)) continue;
    offers_.push_back({drafts_for(*sequence), sequence->drafting.acceptance.rate(acceptance_.rate(kHopedAcceptance))});
    tokens += sequence->length();
    rows += sequence->length() - sequence->computed;
  }
  const auto sequences = static_cast<int>(offers_.size());
  if (sequences == 0) return 0;
  int most = speculation_.drafts;
  for (const auto& [first, last, drafts] : speculation_.by_batch) {
    if (sequences >= first && sequences <= last) most = std::min(drafts, speculation_.drafts);
  }
  // The scheduler would give all its room to those first in line.
  const auto takers =
      static_cast<int>(std::ranges::count_if(offers_, [](const DraftOffer& offer) { return offer.drafts > 0; }));
  const int share = std::max(scheduler_.room_for_drafts(sequences, rows), 0) / std::max(takers, 1);
  if (!speculation_.adaptive) return std::min(most, std::max(share, 1));
  most = std::min(most, share);
  if (takers == 0 || most == 0) return 0;
  // The policy would leave a drafter that is never right so idle that the warning took minutes.
  const bool on_trial =
      !speculation_.looks_up() && stats_.accepted.front() == 0 && stats_.verified.front() < kDraftsBeforeWarning;
  return on_trial ? 1 : policy_.choose(offers_, static_cast<int>(tokens / sequences), most);
}

void Speculator::ask(int drafts) {
  for (const std::shared_ptr<Sequence>& sequence : scheduler_.sequences()) {
    if (decodes(*sequence)) sequence->drafting.wanted = std::min(drafts, drafts_for(*sequence));
  }
}

void Speculator::draft(Batch& batch) {
  if (!speculation_) return;
  for (size_t index = 0; index < batch.chunks.size(); ++index) {
    Chunk& chunk = batch.chunks[index];
    chunk.first_draft = static_cast<int>(batch.drafts.size());
    batch.drafts.resize(batch.drafts.size() + chunk.drafts);
    if (!speculation_.looks_up()) continue;
    const auto drafts = std::span(chunk.sequence->drafting.proposal).first(chunk.drafts);
    const StepSequence& placed = batch.step.sequences[index];
    std::ranges::copy(drafts, batch.drafts.begin() + chunk.first_draft);
    std::ranges::copy(drafts, batch.step.tokens.begin() + placed.yielding_row() + 1);
  }
  if (!speculation_.looks_up() && batch.has_drafts()) run_drafter(model_, speculation_, batch);
}

void Speculator::follow(Batch& batch) {
  if (speculation_.shifts_tokens() && !std::exchange(batch.followed, true)) model_.forward(following_step(batch));
}

bool Speculator::accepts(const Batch& batch, const Chunk& chunk, int32_t& token) const {
  if (chunk.taken == chunk.drafts) return false;
  const int32_t entry = batch.drafts[chunk.first_draft + chunk.taken];
  const int32_t draft = speculation_.looks_up() ? entry : model_.drafts()[entry];
  if (speculation_.synthetic_length == 0) return token == draft;
  // The two whole numbers around the length come in the proportion that gives it.
  const double chance =
      static_cast<double>(mix_bits(chunk.sequence->seed + mix_bits(chunk.end_position)) >> 11) * 0x1p-53;
  if (chunk.taken + 2 > speculation_.synthetic_length + chance) return false;
  token = std::clamp(draft, 0, vocab_ - 1);
  return true;
}

void Speculator::observe(Sequence& sequence, bool accepted) {
  sequence.drafting.acceptance.observe(accepted, kSequenceMemory);
  acceptance_.observe(accepted, kSharedMemory);
}

// A lookup costs so little that it is made for every token, which shows how it would fare even if nothing is verified.
void Speculator::advance(Sequence& sequence, bool finished) {
  if (!speculation_.looks_up()) return;
  DraftState& own = sequence.drafting;
  const std::span<const int32_t> tokens = sequence.tokens;
  if (!own.proposal.empty()) observe(sequence, own.proposal.front() == tokens.back());
  if (salt_hasher_ && !own.salt) {
    own.salt = salt_hasher_->extend({}, std::as_bytes(std::span(sequence.request().cache_salt)));
  }
  if (finished) {
    if (own.salt) corpus_.add(tokens.subspan(sequence.prompt_length()), *own.salt);
    return;
  }
  own.index.update(tokens, speculation_.shortest_match);
  Match match = own.index.find(tokens, tokens, speculation_.longest_match, [](int /*end*/) { return true; });
  const Match earlier =
      own.salt ? corpus_.find(tokens, speculation_.longest_match, speculation_.drafts, *own.salt) : Match{};
  // A match near the sequence's own end is a repeat, which goes on through the drafts themselves.
  size_t drafts = match.length == 0 ? 0 : speculation_.drafts;
  if (earlier.length > match.length) {
    match = earlier;
    drafts = match.continuation.size();
  }
  own.proposal.resize(std::min(drafts, static_cast<size_t>(match.length * speculation_.drafts_per_match)));
  for (size_t at = 0; at < own.proposal.size(); ++at) {
    own.proposal[at] = match.continuation[at % match.continuation.size()];
  }
}

void Speculator::learn(const Batch& batch, double seconds) {
  if (!speculation_) return;
  for (const std::shared_ptr<Sequence>& sequence : scheduler_.sequences()) sequence->drafting.state_row = kAbsent;
  bool only_decoded = true;
  int64_t tokens = 0;
  for (size_t index = 0; index < batch.chunks.size(); ++index) {
    const Chunk& chunk = batch.chunks[index];
    const StepSequence& placed = batch.step.sequences[index];
    only_decoded = only_decoded && placed.first_position >= chunk.sequence->prompt_length() &&
                   (placed.rows == 1 || chunk.drafts != 0);
    tokens += chunk.end_position;
    if (chunk.taken == 0) continue;
    chunk.sequence->drafting.state_row = placed.yielding_row() + chunk.taken - 1;
    for (int draft = 0; draft < chunk.drafts; ++draft) {
      ++stats_.verified[draft];
      stats_.accepted[draft] += draft < chunk.accepted ? 1 : 0;
      if (!speculation_.looks_up() && draft < chunk.taken) observe(*chunk.sequence, draft < chunk.accepted);
    }
  }
  const auto sequences = static_cast<int>(batch.chunks.size());
  if (only_decoded) {
    policy_.record(sequences, static_cast<int>(batch.drafts.size()), static_cast<int>(tokens / sequences), seconds);
  }
  warn_if_useless();
}

void Speculator::warn_if_useless() {
  const int64_t tried = stats_.verified.front();
  const int64_t accepted = stats_.accepted.front();
  if (speculation_.looks_up() || tried < kDraftsBeforeWarning || accepted * kDraftsBeforeWarning > tried ||
      std::exchange(warned_, true)) {
    return;
  }
  log_warning(
      "only {} of {} first drafts were accepted. The drafter was probably trained for another model, revision or "
      "quantization",
      accepted, tried);
}

}  // namespace nibble
