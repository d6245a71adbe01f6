#include "engine/step_message.h"

#include <cstring>

namespace nibble {

std::vector<int32_t> encode_step(const Step& step, bool with_logits) {
  std::vector<int32_t> words = {with_logits ? 1 : 0};
  const auto add_list = [&](std::span<const int32_t> list) {
    words.push_back(static_cast<int32_t>(list.size()));
    words.insert(words.end(), list.begin(), list.end());
  };
  add_list(step.tokens);
  add_list(step.output_rows);
  for (const StepSequence& sequence : step.sequences) {
    words.insert(words.end(), {sequence.first_row, sequence.rows, sequence.first_position,
                               static_cast<int32_t>(sequence.tables.size())});
    for (const PageTable& table : sequence.tables) {
      words.push_back(table.first);
      add_list(table.pages);
    }
  }
  return words;
}

ReceivedStep::ReceivedStep(const Bytes& message) : words_(message.size() / sizeof(int32_t)) {
  std::memcpy(words_.data(), message.data(), message.size());
  size_t at = 0;
  const auto word = [&] { return words_[at++]; };
  const auto list = [&] {
    const auto length = static_cast<size_t>(word());
    at += length;
    return std::span<const int32_t>(words_).subspan(at - length, length);
  };
  with_logits_ = word() != 0;
  for (std::vector<int32_t>* field : {&step_.tokens, &step_.output_rows}) {
    const std::span<const int32_t> values = list();
    field->assign(values.begin(), values.end());
  }
  while (at < words_.size()) {
    StepSequence& sequence = step_.sequences.emplace_back(StepSequence{word(), word(), word()});
    sequence.tables.resize(word());
    for (PageTable& table : sequence.tables) table = {word(), list()};
  }
}

}  // namespace nibble
