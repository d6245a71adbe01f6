#pragma once

#include <cstdint>

namespace nibble::cuda {

// A StepSequence, as kernels see it.
struct SequenceView {
  int32_t first_row = 0;
  int32_t rows = 0;  // 0 if it only pads the step
  int32_t first_position = 0;
  int32_t prompt_rows_before = 0;
  int32_t absorbed = 0;
  int32_t snapshot_end = 0;
  int32_t second_segment = 0;
  int32_t drafts = 0;

  constexpr int end() const { return first_position + rows; }
  constexpr int kept_end() const { return end() - drafts; }
  constexpr int row_of(int position) const { return first_row + position - first_position; }
};

// Of a RowPlace: its shifts, and then how far it sees ahead.
inline constexpr int kPlaceWords = 4;

// A step's sequences: first those that decode, which have one row or else drafts, and then the prompts. Rows that only
// pad the step belong to a sequence after them all, which has no rows.
struct StepView {
  const SequenceView* sequences = nullptr;
  const int32_t* sequence_of_row = nullptr;
  const int32_t* table_starts = nullptr;
  const int32_t* pages = nullptr;
  const int32_t* places = nullptr;
  int rows = 0;
  int decoding = 0;
  int width = 1;  // none that decodes has more rows
  int prompts = 0;
  int prompt_rows = 0;
  int longest_prompt = 0;  // up to its last row in this step
  int least_splits = 1;    // of a decoding sequence's keys; more if one is much longer than the rest

  constexpr const int32_t* shifts(int row) const { return places + int64_t{row} * kPlaceWords; }
  constexpr int ahead(int row) const { return shifts(row)[kPlaceWords - 1]; }

  // A cache group's is indexed by position / kPageTokens.
  constexpr const int32_t* table(int group, int sequence) const {
    return pages + table_starts[group * (decoding + prompts) + sequence];
  }

  // Work is numbered across the prompts. Gives the one that has `item`, where first_item(prompt) never falls.
  template <class FirstItem>
  constexpr int find_prompt(int item, const FirstItem& first_item) const {
    int low = 0;
    for (int high = prompts; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_item(middle) <= item ? low : high) = middle;
    }
    return low;
  }
};

}  // namespace nibble::cuda
