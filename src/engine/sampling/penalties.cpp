#include "engine/sampling/penalties.h"

namespace nibble {

Penalties::Entry& Penalties::entry_for(int32_t token) {
  const auto [entry, fresh] = entries_.try_emplace(token, Entry{edits_.size()});
  if (fresh) edits_.push_back({token});
  return entry->second;
}

std::span<const LogitEdit> Penalties::update(const SamplingParams& params, std::span<const int32_t> tokens,
                                             int prompt_length) {
  if (counted_ == 0) {
    for (const auto& [token, bias] : params.logit_bias) {
      const size_t edit = entry_for(token).edit;
      edits_[edit].bias += bias;
    }
    if (params.repetition_penalty == 1) counted_ = prompt_length;
  }
  for (; params.penalizes() && counted_ < std::ssize(tokens); ++counted_) {
    Entry& entry = entry_for(tokens[counted_]);
    LogitEdit& edit = edits_[entry.edit];
    edit.repetition_penalty = params.repetition_penalty;
    if (counted_ < prompt_length) continue;
    edit.penalty = params.presence_penalty + params.frequency_penalty * static_cast<float>(++entry.count);
  }
  return edits_;
}

}  // namespace nibble
