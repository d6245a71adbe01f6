// Decodes every encoding. The width of the codes shapes the loops, so it is a specialization constant. The kind of
// scale is only data: it is read too seldom to be worth more pipelines.

// CodeKind, in its order.
const int kInt4 = 0;
const int kInt8 = 1;
const int kFp4 = 2;
const int kTable4 = 3;
const int kFp8 = 4;
const int kBf16 = 5;
const int kF16 = 6;
const int kF32 = 7;

layout(constant_id = 3) const int kCodes = kInt4;
layout(constant_id = 4) const int kHasZeros = 0;
layout(constant_id = 5) const int kPieceGroups = 1;  // 2 for 4-bit codes in groups of 16

// Columns are decoded in octets.
const int kOctets = kCodes >= kBf16 ? 1 : kCodes == kInt8 || kCodes == kFp8 ? 2 : 4;
const int kPieceCols = 8 * kOctets;

// Some columns of one row, just as they were loaded, so that nothing waits for them until they are decoded.
struct Piece {
  uvec4 codes;
  uvec4 more_codes;  // an octet of floats takes two loads
  uvec2 scales;
  uvec2 zeros;
};

// Of the row that is `further` on in the same tile. Given apart, that becomes a constant offset of the load.
Piece load_piece(MatrixView matrix, int row, int further, int index) {
  const int kLoads = kCodes == kF32 ? 2 : 1;
  uint tile = uint(row) / kTileRows;
  uint within = uint(row) % kTileRows;
  uint first = (tile * (uint(matrix.cols) / kPieceCols) + index) * kLoads * kTileRows + within;
  Word4s codes = Word4s(matrix.codes + Address(first) * kPieceBytes);
  Piece piece = Piece(codes.at[further], uvec4(0), uvec2(0), uvec2(0));
  if (kCodes == kF32) piece.more_codes = codes.at[further + kTileRows];
  if (kCodes >= kBf16) return piece;
  [[unroll]] for (int group = 0; group < kPieceGroups; ++group) {
    uint place =
        (tile * matrix.groups + (index * kPieceCols >> matrix.group_shift) + group) * kTileRows + within + further;
    piece.scales[group] = Words(matrix.scales).at[place * (uint(matrix.scale_bits) / 8) / 4];
    if (kHasZeros != 0) piece.zeros[group] = Words(matrix.zeros).at[place / 4];
  }
  return piece;
}

int group_of(int octet) { return octet * kPieceGroups / kOctets; }

float scale_of(MatrixView matrix, Piece piece, int row, int group) {
  if (kCodes >= kBf16) return 1;
  int field = bitfieldExtract(int(piece.scales[group]), row * matrix.scale_bits & 31, matrix.scale_bits);
  uint bits = uint(field << matrix.scale_shift & matrix.scale_mask);
  return matrix.scale_is_half != 0 ? unpackHalf2x16(bits).x : uintBitsToFloat(bits);
}

int zero_of(Piece piece, int row, int group) {
  return kHasZeros != 0 ? int(piece.zeros[group] >> (row * 8 & 31) & 255u) : kCodes == kInt4 ? 8 : 128;
}

// Set in the mantissa of 2^23, a code becomes a float without the slow conversion. Every step is exact.
vec4 integer_codes(MatrixView matrix, uvec4 fields, vec4 units, float zero) {
  precise vec4 values = fma(uintBitsToFloat(fields | uint(matrix.two_to_23)), units, -(8388608 * units + zero));
  return values;
}

// Before any scale. The loader makes up in the global scale for floats that come out too small.
mat2x4 decode(MatrixView matrix, Piece piece, int row, int octet) {
  if (kCodes == kF32) return mat2x4(uintBitsToFloat(piece.codes), uintBitsToFloat(piece.more_codes));
  if (kCodes == kF16) return mat2x4(from_halves(piece.codes.xy), from_halves(piece.codes.zw));
  if (kCodes == kBf16) return mat2x4(from_bf16(piece.codes.xy), from_bf16(piece.codes.zw));
  float zero = zero_of(piece, row, group_of(octet));
  mat2x4 values;
  [[unroll]] for (int side = 0; side < 2; ++side) {
    uint word = piece.codes[kOctets == 2 ? (2 * octet + side) % 4 : octet];
    if (kCodes == kInt4) {
      uvec4 units = uvec2(1, 256).xxyy << 4 * side;
      values[side] = integer_codes(matrix, uvec2(word, word >> 16).xyxy & 15 * units, 1 / vec4(units), zero);
    } else if (kCodes == kInt8) {
      uvec4 fields = uvec2(word, word >> 16).xxyy & uvec2(0xFF, 0xFF00).xyxy;
      values[side] = integer_codes(matrix, fields, 1 / vec4(1, 256, 1, 256), zero);
    } else if (kCodes == kFp8) {
      values[side] = from_e4m3(word);
    } else if (kCodes == kTable4) {
      [[unroll]] for (int at = 0; at < 4; ++at) {
        values[side][at] = Floats(matrix.table).at[word >> 16 * side + 4 * at & 15u];
      }
    } else {
      // As halves, of columns four apart, these are 2^-14 of their values.
      uvec2 pairs = uvec2(word >> 8 * side, word >> 8 * side + 4);
      vec4 four = from_halves((pairs & 0x00070007u) << 9 | (pairs & 0x00080008u) << 12);
      values[0][2 * side] = four.x;
      values[1][2 * side] = four.y;
      values[0][2 * side + 1] = four.z;
      values[1][2 * side + 1] = four.w;
    }
  }
  return values;
}
