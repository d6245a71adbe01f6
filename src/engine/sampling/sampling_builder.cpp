#include "engine/sampling/sampling_builder.h"

#include <algorithm>

#include "base/error.h"
#include "base/numbers.h"

namespace nibble {
namespace {

constexpr float kGreedyBelow = 1e-5F;

bool is_empty(std::span<const uint32_t> mask) {
  return std::ranges::all_of(mask, [](uint32_t word) { return word == 0; });
}

}  // namespace

void SamplingBuilder::clear() {
  std::apply([](auto&... lists) { (lists.clear(), ...); }, Sampling::fields(sampling_));
  top_logprobs_ = 0;
  edits_end_ = masks_end_ = 0;
}

void SamplingBuilder::add_unused() {
  sampling_.edits.resize(edits_end_);
  sampling_.masks.resize(masks_end_);
  add({}, std::nullopt);
}

void SamplingBuilder::add_score(int32_t token, int alternatives) { add({.given_token = token}, alternatives); }

// The row depends on the sequence alone, so that a seed gives the same tokens in any company.
void SamplingBuilder::add_next_token(Sequence& sequence, std::span<const uint32_t> allowed, int ahead) {
  const int generated = sequence.generated() + ahead;
  const Request& request = sequence.request();
  const SamplingParams& params = request.sampling;
  SamplingRow row{.temperature = params.temperature < kGreedyBelow ? 0 : params.temperature,
                  .top_p = params.top_p,
                  .top_k = params.top_k,
                  .min_p = params.min_p,
                  .random = mix_bits(sequence.seed) + generated};
  const std::span<const int32_t> forbidden =
      std::span(request.stop_tokens).first(generated < request.min_tokens ? request.stop_tokens.size() : 0);
  if (!allowed.empty() || !forbidden.empty()) row.first_mask_word = add_mask(allowed, forbidden);

  const std::span<const LogitEdit> edits = sequence.penalties.update(params, sequence.tokens, sequence.prompt_length());
  row.first_edit = static_cast<int>(sampling_.edits.size());
  row.edits = static_cast<int>(edits.size());
  sampling_.edits.insert(sampling_.edits.end(), edits.begin(), edits.end());
  add(row, request.logprobs);
}

void SamplingBuilder::add(SamplingRow row, std::optional<int> alternatives) {
  if (alternatives) {
    row.logprobs = std::min(*alternatives, vocab_);
    row.first_logprob = top_logprobs_;
    top_logprobs_ += row.logprobs;
  }
  sampling_.rows.push_back(row);
  edits_end_ = sampling_.edits.size();
  masks_end_ = sampling_.masks.size();
}

int SamplingBuilder::add_mask(std::span<const uint32_t> allowed, std::span<const int32_t> forbidden) {
  const size_t first = sampling_.masks.size();
  sampling_.masks.resize(first + ceil_div(vocab_, 32), allowed.empty() ? ~0U : 0);
  const std::span<uint32_t> mask = std::span(sampling_.masks).subspan(first);
  std::copy_n(allowed.begin(), std::min(allowed.size(), mask.size()), mask.begin());
  mask.back() &= ~0U >> (32 * mask.size() - vocab_);
  if (is_empty(mask)) fail("the request's constraints leave no token to choose");
  const std::vector<uint32_t> before(mask.begin(), forbidden.empty() ? mask.begin() : mask.end());
  for (const int32_t token : forbidden) {
    if (token >= 0 && token < vocab_) mask[token / 32] &= ~(1U << (token % 32));
  }
  // An output that its grammar has completed may end, however short it is.
  if (is_empty(mask)) std::ranges::copy(before, mask.begin());
  return static_cast<int>(first);
}

}  // namespace nibble
