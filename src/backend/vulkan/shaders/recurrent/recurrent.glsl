// What the shaders of a delta net or Mamba-2 share: the columns of a projected row, and the blocks of a state.

PUSHED(RecurrentArgs, layer)
ARRAY(RecurrentLayers, RecurrentLayer, 8);
ARRAY(SequenceViews, SequenceView, 4);

// StateTable, counted back from the end of a row's tables.
const int kBefore = 3;
const int kAfter = 2;
const int kSnapshot = 1;

const int kMaxTaps = 4;
const int kTileColumns = 16;

RecurrentLayer layer;

int ratio() { return layer.value_heads / layer.key_heads; }
int key_width() { return layer.key_heads * layer.key_dim; }
int channels() { return 2 * key_width() + layer.value_heads * layer.value_dim; }
int convolved_stride() { return channels() + 2 * layer.value_heads; }

// The channels are q, k and v.
int column_of(int channel) {
  if (layer.by_key_head == 0) return channel;
  int values = ratio() * layer.value_dim;
  int head_width = 2 * (layer.key_dim + values);
  int value = channel - 2 * key_width();
  if (value >= 0) return value / values * head_width + 2 * layer.key_dim + value % values;
  return channel % key_width() / layer.key_dim * head_width + channel / key_width() * layer.key_dim +
         channel % layer.key_dim;
}

Floats state_block(SequenceView sequence, int table, int index) {
  int block = layer.first_block + index;
  int slot = block / layer.slot_blocks;
  int start = Ints(args.step.table_starts).at[(sequence.first_row + 1) * args.step.tables - table];
  return Floats(Addresses(args.step.pages).at[start + slot / layer.planes] + slot % layer.planes * layer.plane_bytes +
                block % layer.slot_blocks * layer.block_floats * 4);
}

// The history has a row for each position modulo the taps.
Floats history(SequenceView sequence, int table, int position, int channel) {
  int at = (position + kMaxTaps * layer.taps) % layer.taps * layer.channel_stride + channel;
  Floats block = state_block(sequence, table, layer.head_tiles * layer.value_heads + at / layer.block_floats);
  return Floats(Address(block) + at % layer.block_floats * 4);
}

float convolution_input(SequenceView sequence, int position, int channel) {
  if (position >= sequence.first_position) {
    int row = sequence.first_row + position - sequence.first_position;
    return Floats(args.projected).at[row * args.projected_stride + column_of(channel)];
  }
  return sequence.absorbed == 0 ? 0 : history(sequence, kBefore, position, channel).at[0];
}
