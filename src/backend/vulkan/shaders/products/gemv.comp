#version 460
// Products of a few rows, with RMSNorm before and the activation after. Some neighbouring lanes take a piece of four
// rows each, and pass its inputs round by shuffles. A workgroup's other lanes take the other pieces. In float32 the
// order of the sums depends only on the matrix, which makes this the plain path too.
//
// The code is kept short, so that a step's shaders stay in the instruction cache. Loading a turn ahead is slower.
#extension GL_EXT_integer_dot_product : require
#include "common.glsl"
#include "formulas.glsl"
#include "weights.glsl"

PUSHED(ProductArgs, matrices)
ARRAY(Float2s, vec2, 8);

layout(constant_id = 6) const int kTokens = 1;
layout(constant_id = 7) const int kWeighsInput = 0;
layout(constant_id = 8) const int kPacked = 0;  // multiplies int4 codes by packed integer dot products
layout(constant_id = 9) const int kLanes = 8;   // or 4

const int kOwnRows = 4;
const int kRows = kLanes * kOwnRows;
const int kOwnInputs = kPieceCols / kLanes;
const int kOwnFours = (kOwnInputs + 3) / 4;

shared float part_sums[kSubgroups][kTokens][kRows];
shared float part_squares[kTokens][kSubgroups];

MatrixView matrix;
int own_row;
uint starts[kTokens];  // in bytes
float sums[kTokens][kOwnRows];
float squares[kTokens];

Piece pieces[kOwnRows];
vec4 inputs[kTokens][kOwnFours];

uint lane_of(int neighbour) { return gl_SubgroupInvocationID / kLanes * kLanes + neighbour; }

vec4 load_inputs(Address values, int four) {
  if (kOwnInputs == 1) return vec4(Floats(values).at[0], 0, 0, 0);
  return kOwnInputs == 2 ? vec4(Float2s(values).at[0], 0, 0) : Float4s(values).at[four];
}

// Lanes past the last piece take it again with zeros, as shuffles are sure only where all the threads go one way.
void load(int index, bool present) {
  [[unroll]] for (int r = 0; r < kOwnRows; ++r) pieces[r] = load_piece(matrix, own_row, r * kLanes, index);
  uint at = 4 * (index * kPieceCols + thread_index() % kLanes * kOwnInputs);
  vec4 weights[kOwnFours];
  [[unroll]] for (int four = 0; four < kOwnFours; ++four) {
    [[unroll]] for (int token = 0; token < kTokens; ++token) {
      inputs[token][four] = load_inputs(args.source + (starts[token] + at), four);
    }
    if (kWeighsInput != 0) weights[four] = load_inputs(args.norm_weight + at, four);
  }
  [[unroll]] for (int token = 0; token < kTokens; ++token) {
    [[unroll]] for (int four = 0; four < kOwnFours; ++four) {
      vec4 values = present ? inputs[token][four] : vec4(0);
      [[unroll]] for (int own = 0; own < min(kOwnInputs, 4); ++own) squares[token] += values[own] * values[own];
      inputs[token][four] = kWeighsInput != 0 ? values * weights[four] : values;
    }
  }
}

void multiply_floats() {
  [[unroll]] for (int group = 0; group < kPieceGroups; ++group) {
    float unscaled[kTokens][kOwnRows];
    [[unroll]] for (int at = 0; at < kTokens * kOwnRows; ++at) unscaled[at / kOwnRows][at % kOwnRows] = 0;
    [[unroll]] for (int within = 0; within < kOctets / kPieceGroups; ++within) {
      int octet = group * (kOctets / kPieceGroups) + within;
      mat2x4 values[kTokens];
      [[unroll]] for (int token = 0; token < kTokens; ++token) {
        [[unroll]] for (int col = 0; col < 8; ++col) {
          int own = (8 * octet + col) % kOwnInputs;
          values[token][col / 4][col % 4] =
              subgroupShuffle(inputs[token][own / 4][own % 4], lane_of((8 * octet + col) / kOwnInputs));
        }
      }
      [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
        mat2x4 weights = decode(matrix, pieces[r], own_row, octet);
        [[unroll]] for (int token = 0; token < kTokens; ++token) {
          [[unroll]] for (int col = 0; col < 8; ++col) {
            unscaled[token][r] = fma(weights[col / 4][col % 4], values[token][col / 4][col % 4], unscaled[token][r]);
          }
        }
      }
    }
    [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
      float scale = scale_of(matrix, pieces[r], own_row, group);
      [[unroll]] for (int token = 0; token < kTokens; ++token) sums[token][r] += unscaled[token][r] * scale;
    }
  }
}

// The piece's 32 inputs become int16 on a scale of their own, and are multiplied a byte at a time. That takes half the
// instructions of floats, and rounds less than halves would.
void multiply_packed(int token) {
  uint peak = floatBitsToUint(1e-30);
  [[unroll]] for (int four = 0; four < kOwnFours; ++four) {
    uvec4 sizes = floatBitsToUint(inputs[token][four]) & 0x7FFFFFFFu;
    peak = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), peak);
  }
  [[unroll]] for (int lanes = 1; lanes < kLanes; lanes *= 2) peak = max(peak, subgroupShuffleXor(peak, lanes));
  int total = 0;
  uvec2 bytes[kOwnFours];  // the low and the high
  [[unroll]] for (int four = 0; four < kOwnFours; ++four) {
    // Adding 1.5 * 2^23 rounds to a whole number, and leaves it in the low bits.
    uvec4 bits = floatBitsToUint(fma(inputs[token][four], vec4(32760 / uintBitsToFloat(peak)), vec4(12582912)));
    total += int(bits.x + bits.y + bits.z + bits.w - 4 * floatBitsToUint(12582912));
    uvec2 pairs = bits.xz & 0xFFFFu | bits.yw << 16;
    bytes[four] = uvec2(pairs.x, pairs.x >> 8) & 0x00FF00FFu | uvec2(pairs.y << 8, pairs.y) & 0xFF00FF00u;
  }
  [[unroll]] for (int lanes = 1; lanes < kLanes; lanes *= 2) total += subgroupShuffleXor(total, lanes);

  uvec4 lows = uvec4(0);
  ivec4 highs = ivec4(0);
  [[unroll]] for (int four = 0; four < 8; ++four) {
    uvec2 theirs = subgroupShuffle(bytes[four % kOwnFours], lane_of(four / kOwnFours));
    [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
      uint codes = pieces[r].codes[four / 2] >> four % 2 * 4 & 0x0F0F0F0Fu;
      lows[r] += dotPacked4x8EXT(codes, theirs.x);
      highs[r] += dotPacked4x8EXT(int(codes), int(theirs.y));
    }
  }
  float unit = uintBitsToFloat(peak) * (1. / 32760);
  [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
    int sum = highs[r] * 256 + int(lows[r]) - zero_of(pieces[r], own_row, 0) * total;
    sums[token][r] += float(sum) * unit * scale_of(matrix, pieces[r], own_row, 0);
  }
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
  // Branches depend only on this one, so that the compiler sees all the threads take them together.
  MatrixView gate = Matrices(args.matrices).at[entry << args.paired];
  Address up_bias = Matrices(args.matrices).at[(entry << args.paired) + args.paired].bias;
  int first_row = workgroup().x * kRows;
  if (first_row >= gate.rows || gate.kind != args.kind) return;

  own_row = first_row + thread % kLanes;
  [[unroll]] for (int token = 0; token < kTokens; ++token) {
    int row = mapped(args.row_map, min(first_token + token, args.rows - 1) / args.divisor);
    starts[token] = 4 * (args.staged_rows == kAbsent ? row * args.source_stride + matrix.first_input
                                                     : (workgroup().z * args.staged_rows + row) * args.source_stride);
    [[unroll]] for (int r = 0; r < kOwnRows; ++r) sums[token][r] = 0;
    squares[token] = 0;
  }

  // The first threads will each write one result. What that takes is asked for now, so as not to be waited for then.
  int result_token = thread / kRows;
  int result_row = first_row + thread % kRows;
  bool writes = result_token < kTokens && first_token + result_token < args.rows && result_row < matrix.rows;
  int place = (first_token + result_token) * args.target_stride + matrix.first_output + result_row;
  float earlier = writes && args.accumulate != 0 ? Floats(args.target).at[place] : 0;

  int slice = thread / kLanes - side * slices;
  int count = gate.cols / kPieceCols;
  [[dont_unroll]] for (int first = 0; first < count; first += slices) {
    load(min(first + slice, count - 1), first + slice < count);
    if (kPacked == 0) multiply_floats();
    [[unroll]] for (int token = 0; token < kTokens * kPacked; ++token) multiply_packed(token);
  }

  [[unroll]] for (int token = 0; token < kTokens; ++token) {
    if (args.normalizes != 0) {
      float total = subgroupAdd(side == 0 ? squares[token] : 0);
      if (subgroupElect()) part_squares[token][gl_SubgroupID] = total;
    }
    [[unroll]] for (int r = 0; r < kOwnRows; ++r) {
      float sum = sums[token][r] * matrix.global_scale;
      [[unroll]] for (int lanes = kLanes; lanes < kSubgroup; lanes *= 2) sum += subgroupShuffleXor(sum, lanes);
      if (gl_SubgroupInvocationID < kLanes) part_sums[gl_SubgroupID][token][thread % kLanes + r * kLanes] = sum;
    }
  }
  barrier();
  if (!writes) return;

  vec2 biases = vec2(value_or(gate.bias, result_row, 0), value_or(up_bias, result_row, 0));
  float factor = value_or(args.factors, first_token + result_token, 1);
  if (args.normalizes != 0) {
    float total = 0;
    [[unroll]] for (int part = 0; part < kSubgroups; ++part) total += part_squares[result_token][part];
    factor *= inversesqrt(total / matrix.inputs + args.epsilon);
  }
  vec2 pair = vec2(0);
  [[unroll]] for (int part = 0; part < kSubgroups / 2; ++part) {
    pair += vec2(part_sums[part][result_token][thread % kRows],
                 part_sums[kSubgroups / 2 + part][result_token][thread % kRows]);
  }
  if (args.paired == 0) pair = vec2(pair.x + pair.y);
  pair = pair * factor + biases;
  Floats(args.target).at[place] = earlier + activate(args.activation, pair.x, pair.y);
}
