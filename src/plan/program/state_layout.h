#pragma once

#include <cstdint>

#include "models/blocks.h"

// How a sequence's recurrent state is cut into equal blocks of float32 values, so that it can lie in the pool's pages.
namespace nibble {

inline constexpr int kTileColumns = 16;

// One layer's blocks. First come the tiles of each value head's S: kTileColumns of its columns, which do not depend on
// the others. Then comes the convolution's history: up to kMaxTaps inputs of each channel. Both are in a backend's own
// order.
struct StateLayout {
  int key_stride = 0;
  int head_tiles = 0;
  int tiles = 0;
  int channel_stride = 0;
  int history_floats = 0;

  constexpr explicit StateLayout(const RecurrentMath& math)
      : key_stride(padded(math.key_dim)),
        head_tiles(padded(math.value_dim) / kTileColumns),
        tiles(head_tiles * math.value_heads),
        channel_stride(padded(math.channels())),
        history_floats(kMaxTaps * channel_stride) {}

  constexpr int block_floats() const { return key_stride * kTileColumns; }
  constexpr int blocks() const { return tiles + (history_floats + block_floats() - 1) / block_floats(); }

 private:
  static constexpr int padded(int count) { return (count + kTileColumns - 1) / kTileColumns * kTileColumns; }
};

// After those of its cache groups, a sequence has these tables in a step.
enum class StateTable : uint8_t {
  before,    // the state that it starts from
  after,     // which may be the same pages
  snapshot,  // a copy from along the way, if one is asked for
};

inline constexpr int kStateTables = 3;

// All the layers' together. They have blocks of one size.
struct StateShape {
  int blocks = 0;
  int block_bytes = 0;
};

}  // namespace nibble
