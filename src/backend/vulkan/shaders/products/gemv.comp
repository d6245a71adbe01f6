#version 460
// Products of a few rows, with RMSNorm before and the activation after. Eight neighbouring lanes take a piece of some
// rows, which share the loads of the input, and a workgroup's other lanes take the other pieces. In float32 the order
// of the sums depends only on the matrix, which makes this the plain path too.
#extension GL_EXT_integer_dot_product : require
#include "common.glsl"
#include "formulas.glsl"
#include "weights.glsl"

PUSHED(ProductArgs, matrices)

layout(constant_id = 6) const int kTokens = 1;
layout(constant_id = 7) const int kWeighsInput = 0;
layout(constant_id = 8) const int kOwnRows = 4;  // or 1, which spreads a small matrix over more of the GPU
layout(constant_id = 9) const int kPacked = 0;   // multiplies int4 codes by packed integer dot products

const int kLanes = 8;
const int kRows = kLanes * kOwnRows;
const int kOwnPieces = 4 / kOwnRows;
const int kPartThreads = kSubgroup > kLanes ? kSubgroup : kLanes;
const int kParts = kThreads / kPartThreads;

shared float part_sums[kParts][kTokens][kRows];
shared float part_squares[kTokens][kSubgroups];

MatrixView matrix;
int own_row;
uint starts[kTokens];  // in bytes
vec4 sums[kTokens];
float squares[kTokens];

void multiply_floats(Piece pieces[4], int p, int index) {
  Float4s norm_weights = Float4s(args.norm_weight + uint(index * kPieceCols * 4));
  [[unroll]] for (int group = 0; group < kPieceGroups; ++group) {
    vec4 unscaled[kTokens];
    [[unroll]] for (int token = 0; token < kTokens; ++token) unscaled[token] = vec4(0);
    [[unroll]] for (int within = 0; within < kOctets / kPieceGroups; ++within) {
      int octet = group * (kOctets / kPieceGroups) + within;
      mat2x4 inputs[kTokens];
      [[unroll]] for (int token = 0; token < kTokens; ++token) {
        Float4s values = Float4s(args.source + (starts[token] + uint(index * kPieceCols * 4)));
        [[unroll]] for (int four = 0; four < 2; ++four) {
          inputs[token][four] = values.at[2 * octet + four];
          if (kWeighsInput != 0) inputs[token][four] *= norm_weights.at[2 * octet + four];
        }
      }
      [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
        mat2x4 weights = decode(matrix, pieces[p + r], own_row, octet);
        [[unroll]] for (int token = 0; token < kTokens; ++token) {
          [[unroll]] for (int col = 0; col < 8; ++col) {
            unscaled[token][r] = fma(weights[col / 4][col % 4], inputs[token][col / 4][col % 4], unscaled[token][r]);
          }
        }
      }
    }
    [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
      float scale = scale_of(matrix, pieces[p + r], own_row, group);
      [[unroll]] for (int token = 0; token < kTokens; ++token) sums[token][r] += unscaled[token][r] * scale;
    }
  }
}

// The piece's 32 inputs become int16 on a scale of their own, four in each of its lanes, and are multiplied a byte at a
// time. That takes half the instructions of floats, and rounds less than halves would.
void multiply_packed(Piece pieces[4], int p, vec4 values, int token) {
  uvec4 sizes = floatBitsToUint(values) & 0x7FFFFFFFu;
  uint peak = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), floatBitsToUint(1e-30));
  [[unroll]] for (int lanes = 1; lanes < kLanes; lanes *= 2) peak = max(peak, subgroupShuffleXor(peak, lanes));
  // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
  uvec4 bits = floatBitsToUint(fma(values, vec4(32760 / uintBitsToFloat(peak)), vec4(12582912)));
  int total = int(bits.x + bits.y + bits.z + bits.w - 4 * floatBitsToUint(12582912));
  [[unroll]] for (int lanes = 1; lanes < kLanes; lanes *= 2) total += subgroupShuffleXor(total, lanes);
  uvec2 pairs = bits.xz & 0xFFFFu | bits.yw << 16;
  uint low_bytes = pairs.x & 0x00FF00FFu | pairs.y << 8 & 0xFF00FF00u;
  uint high_bytes = pairs.x >> 8 & 0x00FF00FFu | pairs.y & 0xFF00FF00u;

  uvec4 lows = uvec4(0);
  ivec4 highs = ivec4(0);
  [[unroll]] for (int four = 0; four < kLanes; ++four) {
    uint lane = gl_SubgroupInvocationID / kLanes * kLanes + four;
    uint low = subgroupShuffle(low_bytes, lane);
    int high = int(subgroupShuffle(high_bytes, lane));
    [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
      uint codes = pieces[p + r].codes[four / 2] >> four % 2 * 4 & 0x0F0F0F0Fu;
      lows[r] += dotPacked4x8EXT(codes, low);
      highs[r] += dotPacked4x8EXT(int(codes), high);
    }
  }
  float unit = uintBitsToFloat(peak) * (1. / 32760);
  [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
    int sum = highs[r] * 256 + int(lows[r]) - zero_of(pieces[p + r], own_row, 0) * total;
    sums[token][r] += float(sum) * unit * scale_of(matrix, pieces[p + r], own_row, 0);
  }
}

// What a thread loads for a turn, which it asks for one turn ahead.
struct Loads {
  Piece pieces[4];    // of four rows, or four of one row
  vec4 values[4][4];  // [piece][token], for packed products
  vec4 norm_weights[4];
};

Loads load_turn(int first, int slices) {
  Loads loads;
  [[unroll]] for (int p = 0; p < kOwnPieces; ++p) {
    int index = min(first + p * slices, matrix.cols / kPieceCols - 1);
    [[unroll]] for (int r = 0; r < kOwnRows; ++r) loads.pieces[p + r] = load_piece(matrix, own_row, r * kLanes, index);
    if (kPacked == 0) continue;
    uint at = 16 * (index * kLanes + thread_index() % kLanes);
    [[unroll]] for (int token = 0; token < kTokens; ++token) {
      loads.values[p][token] = Float4s(args.source + (starts[token] + at)).at[0];
    }
    if (kWeighsInput != 0) loads.norm_weights[p] = Float4s(args.norm_weight + at).at[0];
  }
  return loads;
}

void main() {
  int thread = thread_index();
  int first_token = workgroup().y * kTokens;
  int entry = word_or(args.experts, first_token, workgroup().z);
  if (entry == kAbsent) return;
  // Half of the threads take each matrix of a pair.
  int slices = kThreads / kLanes >> args.paired;
  int side = thread / kLanes >= slices ? 1 : 0;
  matrix = Matrices(args.matrices).at[(entry << args.paired) + side];
  int first_row = workgroup().x * kRows;
  if (first_row >= matrix.rows || matrix.kind != args.kind) return;

  own_row = first_row + thread % kLanes;
  [[unroll]] for (int token = 0; token < kTokens; ++token) {
    int row = mapped(args.row_map, min(first_token + token, args.rows - 1) / args.divisor);
    starts[token] = 4 * (args.staged_rows == kAbsent ? row * args.source_stride + matrix.first_input
                                                     : (workgroup().z * args.staged_rows + row) * args.source_stride);
    sums[token] = vec4(0);
    squares[token] = 0;
  }
  int index = thread / kLanes - side * slices;
  Loads next = load_turn(index, slices);

  // The first threads will each write one result.
  int result_token = thread / kRows;
  int result_row = first_row + thread % kRows;
  bool writes = result_token < kTokens && first_token + result_token < args.rows && result_row < matrix.rows;
  int place = (first_token + result_token) * args.target_stride + matrix.first_output + result_row;
  float earlier = writes && args.accumulate != 0 ? Floats(args.target).at[place] : 0;

  for (int at = thread; kPacked == 0 && args.normalizes != 0 && at < matrix.cols / 4; at += kThreads) {
    [[unroll]] for (int token = 0; token < kTokens; ++token) {
      vec4 values = Float4s(args.source + starts[token]).at[at];
      squares[token] += dot(values, values);
    }
  }
  for (int pieces = matrix.cols / kPieceCols; index < pieces; index += kOwnPieces * slices) {
    Loads own = next;
    if (index + kOwnPieces * slices < pieces) next = load_turn(index + kOwnPieces * slices, slices);
    [[unroll]] for (int p = 0; p < kOwnPieces; ++p) {
      if (p != 0 && index + p * slices >= pieces) continue;
      if (kPacked == 0) multiply_floats(own.pieces, p, index + p * slices);
      [[unroll]] for (int token = 0; token < kTokens * kPacked; ++token) {
        vec4 values = own.values[p][token];
        if (side == 0) squares[token] += dot(values, values);
        multiply_packed(own.pieces, p, kWeighsInput != 0 ? values * own.norm_weights[p] : values, token);
      }
    }
  }

  [[unroll]] for (int token = 0; token < kTokens; ++token) {
    if (args.normalizes != 0) {
      float total = subgroupAdd(squares[token]);
      if (subgroupElect()) part_squares[token][gl_SubgroupID] = total;
    }
    [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
      float sum = sums[token][r] * matrix.global_scale;
      [[unroll]] for (int lanes = kLanes; lanes < kSubgroup; lanes *= 2) sum += subgroupShuffleXor(sum, lanes);
      if (thread % kPartThreads < kLanes) part_sums[thread / kPartThreads][token][thread % kLanes + r * kLanes] = sum;
    }
  }
  barrier();
  if (!writes) return;

  float factor = value_or(args.factors, first_token + result_token, 1);
  if (args.normalizes != 0) {
    float total = 0;
    [[unroll]] for (int part = 0; part < kSubgroups; ++part) total += part_squares[result_token][part];
    factor *= inversesqrt(total / matrix.inputs + args.epsilon);
  }
  vec2 pair = vec2(0);
  [[unroll]] for (int part = 0; part < kParts / 2; ++part) {
    pair +=
        vec2(part_sums[part][result_token][thread % kRows], part_sums[kParts / 2 + part][result_token][thread % kRows]);
  }
  if (args.paired == 0) pair = vec2(pair.x + pair.y);
  pair *= factor;
  [[unroll]] for (int which = 0; which < 2; ++which) {
    pair[which] +=
        value_or(Matrices(args.matrices).at[(entry << args.paired) + which * args.paired].bias, result_row, 0);
  }
  Floats(args.target).at[place] = earlier + activate(args.activation, pair.x, pair.y);
}
