#pragma once

#include <cstdint>
#include <vector>

#include "checkpoint/config.h"
#include "formats/module.h"

namespace nibble {

// What a config says of the scales' layout. The tensor decides, except where edge blocks are short.
struct ScaleHints {
  std::vector<int64_t> groups;  // the likeliest first
  int64_t block_rows = 128;
  int64_t block_cols = 128;

  void add_group(const Config& size);
  // From [rows, columns] or "128x128".
  void set_block(const Config& size);
};

// Sets the scales, and the blocks that they cover, from a grid that has outputs first.
void attach_scales(const Module& module, QuantMatrix& matrix, const Grid& stored, const ScaleHints& hints);

// For scales that divide the codes.
void invert_scales(const Module& module, QuantMatrix& matrix);

// The one scale over all the others, if the module has or needs it. Its name says whether it multiplies or divides.
void attach_global_scale(const Module& module, QuantMatrix& matrix, std::string_view usual_suffix, const Grid& codes);

// Zero points that are stored one to a word, in the scales' shape.
void attach_plain_zeros(const Module& module, QuantMatrix& matrix, const Grid& zeros, const Grid& scales);

// The group of each input, if the module has such a tensor.
void attach_column_groups(const Module& module, QuantMatrix& matrix, std::string_view suffix, bool reordered);

}  // namespace nibble
