#include "text/reply/detokenizer.h"

#include <algorithm>
#include <utility>

#include "base/strings.h"
#include "base/utf8.h"

namespace nibble {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special, std::vector<int32_t> kept)
    : tokenizer_(&tokenizer), skip_special_(skip_special), kept_(std::move(kept)) {}

std::string Detokenizer::push(int32_t token) {
  if (skip_special_ && tokenizer_->is_special(token) && std::ranges::find(kept_, token) == kept_.end()) return {};
  partial_ += tokenizer_->bytes(token);
  return take_whole_characters(partial_);
}

std::string Detokenizer::finish() { return to_valid_utf8(std::exchange(partial_, {})); }

StopStrings::StopStrings(std::vector<std::string> stops, bool include_stop)
    : stops_(std::move(stops)), include_stop_(include_stop) {}

std::string StopStrings::push(std::string_view text, bool armed) {
  if (hit_) return {};
  const size_t old_size = held_.size();
  held_ += text;

  // The stop that ends first, and of those the longest, is the same however the text was cut.
  size_t end = std::string::npos;
  size_t hold = 0;
  for (const std::string& stop : stops_) {
    hold = std::max(hold, partial_marker_length(held_, stop));
    const size_t at = held_.find(stop, old_size - std::min(old_size, stop.size() - 1));
    if (!armed || at == std::string::npos) continue;
    if (!hit_ || at + stop.size() < end || (at + stop.size() == end && stop.size() > hit_->size())) {
      end = at + stop.size();
      hit_ = stop;
    }
  }
  if (hit_) return finish().substr(0, include_stop_ ? end : end - hit_->size());

  std::string ready = held_.substr(0, held_.size() - hold);
  held_.erase(0, ready.size());
  return ready;
}

std::string StopStrings::finish() { return std::exchange(held_, {}); }

}  // namespace nibble
