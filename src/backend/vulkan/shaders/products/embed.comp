#version 460
// Looks rows up in one part of a table. A thread decodes a piece.
#include "common.glsl"
#include "weights.glsl"

PUSHED(EmbedArgs, table)

// EmbedKey, in its order.
const int kByToken = 0;
const int kByPosition = 1;

void main() {
  int row = workgroup().y;
  int index = workgroup().x * kThreads + thread_index();
  MatrixView table = Matrices(args.table).at[0];
  if (index >= table.cols / kPieceCols) return;
  RowView view = RowViews(args.rows).at[row];
  int key = view.feed == kAbsent ? view.token : int(Floats(args.sampled).at[view.feed]);
  if (args.key != kByToken) key = args.key == kByPosition ? view.position : view.segment;
  int entry = key - args.first_key - table.first_output;
  bool present = entry >= 0 && entry < table.rows;
  if (!present) entry = 0;

  Piece piece = load_piece(table, entry, 0, index);
  for (int octet = 0; octet < kOctets; ++octet) {
    float scale = scale_of(table, piece, entry, group_of(octet)) * table.global_scale;
    mat2x4 values = decode(table, piece, entry, octet) * scale * args.scale;
    for (int at = 0; at < 8; ++at) {
      int col = mapped(table.column_order, index * kPieceCols + 8 * octet + at);
      if (col < 0 || col >= table.inputs) continue;
      int place = row * args.target_stride + col;
      float earlier = args.accumulate != 0 ? Floats(args.target).at[place] : 0;
      Floats(args.target).at[place] = present ? earlier + values[at / 4][at % 4] : earlier;
    }
  }
}
