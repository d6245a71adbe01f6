#include "text/grammar/token_filters.h"

#include <algorithm>

#include "base/error.h"
#include "text/reply/detokenizer.h"
#include "text/reply/reply_parser.h"

namespace nibble {
namespace {

using Mask = std::vector<uint32_t>;

size_t mask_words(int tokens) { return (static_cast<size_t>(tokens) + 31) / 32; }
uint32_t bit(int32_t token) { return 1U << (token % 32); }

bool allows(std::span<const uint32_t> mask, int32_t token) {
  return mask.empty() || (static_cast<size_t>(token / 32) < mask.size() && (mask[token / 32] & bit(token)) != 0);
}

class AllowOnly final : public TokenFilter {
 public:
  AllowOnly(std::span<const int32_t> tokens, int vocab_size) : mask_(mask_words(vocab_size)) {
    for (const int32_t token : tokens) mask_.at(token / 32) |= bit(token);
  }

  std::span<const uint32_t> allowed() override { return mask_; }
  void accept(int32_t /*token*/) override {}

 private:
  Mask mask_;
};

class ForbidAtStart final : public TokenFilter {
 public:
  ForbidAtStart(std::span<const int32_t> tokens, int vocab_size) : mask_(mask_words(vocab_size), ~0U) {
    for (const int32_t token : tokens) {
      if (token < vocab_size) mask_[token / 32] &= ~bit(token);
    }
  }

  std::span<const uint32_t> allowed() override { return mask_; }
  void accept(int32_t /*token*/) override { mask_.clear(); }

 private:
  Mask mask_;
};

class ForbidSequences final : public TokenFilter {
 public:
  ForbidSequences(std::shared_ptr<const TokenSequences> sequences, int vocab_size)
      : sequences_(std::move(sequences)), vocab_size_(vocab_size) {}

  std::span<const uint32_t> allowed() override {
    mask_.assign(mask_words(vocab_size_), ~0U);
    for (const std::vector<int32_t>& sequence : *sequences_) {
      if (sequence.empty() || sequence.back() >= vocab_size_) continue;
      const bool begun =
          sequence.size() <= output_.size() + 1 && std::equal(sequence.rbegin() + 1, sequence.rend(), output_.rbegin());
      if (begun) mask_[sequence.back() / 32] &= ~bit(sequence.back());
    }
    return mask_;
  }

  void accept(int32_t token) override { output_.push_back(token); }

 private:
  std::shared_ptr<const TokenSequences> sequences_;
  int vocab_size_;
  std::vector<int32_t> output_;
  Mask mask_;
};

class AllOf final : public TokenFilter {
 public:
  explicit AllOf(std::vector<FilterPointer> filters) : filters_(std::move(filters)) {}

  std::span<const uint32_t> allowed() override {
    mask_.clear();
    for (const FilterPointer& filter : filters_) {
      const std::span<const uint32_t> mask = filter->allowed();
      if (mask.empty()) continue;
      mask_.resize(mask_.empty() ? mask.size() : std::min(mask_.size(), mask.size()), ~0U);
      for (size_t i = 0; i < mask_.size(); ++i) mask_[i] &= mask[i];
    }
    if (!mask_.empty() && std::ranges::all_of(mask_, [](uint32_t word) { return word == 0; })) {
      fail("the grammar, allowed_token_ids and bad_words together leave no token to choose");
    }
    return mask_;
  }

  void accept(int32_t token) override {
    for (const FilterPointer& filter : filters_) filter->accept(token);
  }

 private:
  std::vector<FilterPointer> filters_;
  Mask mask_;
};

class ReasoningBudget final : public TokenFilter {
 public:
  ReasoningBudget(const Tokenizer& tokenizer, const Markup& markup, ReplyStart start, int budget, FilterPointer inner)
      : detokenizer_(tokenizer, true, markup.marker_tokens(tokenizer, false)),
        parser_(make_reply_parser({.markup = markup, .start = start})),
        closing_(tokenizer.encode(markup.end_of_reasoning(), false)),
        left_(budget),
        inner_(std::move(inner)) {}

  std::span<const uint32_t> allowed() override {
    const std::span<const uint32_t> mask = inner_ ? inner_->allowed() : std::span<const uint32_t>();
    // A grammar may first need the rest of a character.
    forcing_ = (written_ > 0 || (left_ <= 0 && parser_->in_reasoning())) && allows(mask, closing_.at(written_));
    if (!forcing_) return mask;
    forced_.assign(mask_words(closing_[written_] + 1), 0);
    forced_.back() = bit(closing_[written_]);
    return forced_;
  }

  void accept(int32_t token) override {
    if (inner_) inner_->accept(token);
    if (parser_->in_reasoning()) --left_;
    parser_->push(detokenizer_.push(token));
    written_ = forcing_ ? (written_ + 1) % closing_.size() : 0;
  }

 private:
  Detokenizer detokenizer_;
  std::unique_ptr<ReplyParser> parser_;
  std::vector<int32_t> closing_;
  size_t written_ = 0;
  bool forcing_ = false;
  int left_;
  FilterPointer inner_;
  Mask forced_;
};

}  // namespace

FilterPointer allow_only(std::span<const int32_t> tokens, int vocab_size) {
  return std::make_shared<AllowOnly>(tokens, vocab_size);
}

FilterPointer forbid_at_start(std::span<const int32_t> tokens, int vocab_size) {
  return std::make_shared<ForbidAtStart>(tokens, vocab_size);
}

FilterPointer forbid_sequences(std::shared_ptr<const TokenSequences> sequences, int vocab_size) {
  return std::make_shared<ForbidSequences>(std::move(sequences), vocab_size);
}

FilterPointer all_of(std::vector<FilterPointer> filters) {
  std::erase(filters, nullptr);
  if (filters.size() > 1) return std::make_shared<AllOf>(std::move(filters));
  return filters.empty() ? nullptr : filters[0];
}

FilterPointer limit_reasoning(const Tokenizer& tokenizer, const Markup& markup, ReplyStart start, int budget,
                              FilterPointer inner) {
  if (!markup.has_reasoning()) return inner;
  return std::make_shared<ReasoningBudget>(tokenizer, markup, start, budget, std::move(inner));
}

}  // namespace nibble
