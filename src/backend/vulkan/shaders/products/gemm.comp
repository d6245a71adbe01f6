#version 460
// Products of many rows, with split-K. Each step decodes some columns of the weights to halves in shared memory, beside
// those of the staged input, while the next step's loads are under way. With COOPERATIVE a subgroup multiplies its part
// of the block by cooperative matrices. Otherwise each thread does so for a few tokens and four rows.
#include "common.glsl"
#ifdef COOPERATIVE
#include "matrices.glsl"
#endif
#include "formulas.glsl"
#include "weights.glsl"

PUSHED(ProductArgs, matrices)

layout(constant_id = 6) const int kBlockTokens = 64;
layout(constant_id = 7) const int kBlockRows = 64;  // divides kThreads
layout(constant_id = 8) const int kDepth = 32;
layout(constant_id = 9) const int kPartTokens = 32;
layout(constant_id = 10) const int kPartRows = 32;
#ifndef COOPERATIVE
const int kM = 1;
#endif

const int kTokenParts = kBlockTokens / kPartTokens;
const int kRowParts = kBlockRows / kPartRows;
const int kRowThreads = kThreads / kBlockRows;
const int kStepOctets = kDepth / 8;
const int kStepPieces = kDepth / kPieceCols;
const int kOwnPieces = (kStepPieces + kRowThreads - 1) / kRowThreads;
const int kOwnInputs = (kBlockTokens * kStepOctets + kThreads - 1) / kThreads;

// The results leave in rounds through the same memory. An odd stride spreads rows over its banks.
const int kStride = kStepOctets + 1;
const int kFirstWeight = kBlockTokens * kStride;
const int kOperandSize = kFirstWeight + kBlockRows * kStride;
const int kResultStride = kBlockRows / 4 + 1;
const int kResultSize = kTokenParts * kM * kResultStride;
shared uvec4 block[kOperandSize > kResultSize ? kOperandSize : kResultSize];
shared int target_rows[kBlockTokens];
shared float token_factors[kBlockTokens];

// With few tokens, multiplying is too short to hide the wait for the next step, so decoding must too. That takes more
// registers than large parts leave.
const bool kAsksEarly = kBlockTokens <= 32;

MatrixView matrix;
int own_row;
int starts[kOwnInputs];
Piece next_pieces[kOwnPieces];
uvec4 next_inputs[kOwnInputs];

void ask_for(int step) {
  [[unroll]] for (int i = 0; i < kOwnPieces; ++i) {
    int piece = min(thread_index() / kBlockRows + i * kRowThreads, kStepPieces - 1);
    next_pieces[i] = load_piece(matrix, own_row, 0, step * kStepPieces + piece);
  }
  [[unroll]] for (int i = 0; i < kOwnInputs; ++i) {
    next_inputs[i] = Word4s(args.source).at[starts[i] + step * kStepOctets];
  }
}

#ifdef COOPERATIVE
// As integer_codes(), but two at a time, in the mantissas of the half 1024.
f16vec2 integer_halves(f16vec2 raised, f16vec2 unit, f16vec2 offset) {
  precise f16vec2 values = fma(raised, unit, offset);
  return values;
}
#endif

// Before the global scale, and lifted.
uvec4 decode_halves(Piece piece, int row, int octet) {
  float scale = scale_of(matrix, piece, row, group_of(octet)) * matrix.lift;
#ifdef COOPERATIVE
  if (kCodes == kInt4) {
    float zero = zero_of(piece, row, group_of(octet));
    uvec4 halves;
    [[unroll]] for (int pair = 0; pair < 4; ++pair) {
      uint fields = piece.codes[octet] >> pair % 2 * 8 & 0x000F000Fu << pair / 2 * 4;
      float unit = pair < 2 ? 1 : 1. / 16;
      f16vec2 codes = integer_halves(unpackFloat2x16(fields | uint(matrix.halves_1024)), f16vec2(unit),
                                     f16vec2(-1024 * unit - zero));
      halves[pair] = packFloat2x16(codes * float16_t(scale));
    }
    return halves;
  }
#endif
  return to_halves(decode(matrix, piece, row, octet) * scale);
}

float result_at(int token, int col) { return uintBitsToFloat(block[token * kResultStride + col / 4][col % 4]); }

void main() {
  int thread = thread_index();
  int split = workgroup().z % args.splits;
  ExpertBlock work;
  work.expert = word_or(args.experts, 3 * workgroup().x, workgroup().z / args.splits);
  work.first = word_or(args.experts, 3 * workgroup().x + 1, workgroup().x * kBlockTokens);
  work.count =
      word_or(args.experts, 3 * workgroup().x + 2, min(kBlockTokens, args.rows - workgroup().x * kBlockTokens));
  if (work.count == 0) return;
  // Half of the block's rows come from each matrix of a pair.
  int width = kBlockRows >> args.paired;
  int first_entry = work.expert << args.paired;
  int own_slot = thread % kBlockRows;
  matrix = Matrices(args.matrices).at[first_entry + own_slot / width];
  int first_row = workgroup().y * width;
  if (first_row >= matrix.rows || matrix.kind != args.kind) return;
  own_row = min(first_row + own_slot % width, matrix.rows - 1);

  int first_staged = args.staged_rows * work.expert;
  for (int token = thread; token < work.count; token += kThreads) {
    int row = mapped(args.sorted, work.first + token);
    target_rows[token] = split * args.rows + row;
    token_factors[token] =
        Floats(args.row_scales).at[first_staged + row / args.divisor] * value_or(args.factors, row, 1);
  }
  [[unroll]] for (int i = 0; i < kOwnInputs; ++i) {
    int at = thread + i * kThreads;
    int row = mapped(args.sorted, work.first + min(at / kStepOctets, work.count - 1));
    starts[i] = (first_staged + row / args.divisor) * (args.source_stride / 8) + at % kStepOctets;
  }

#ifdef COOPERATIVE
  const int kTokenTiles = kPartTokens / kM;
  const int kRowTiles = kPartRows / kN;
  int part = int(gl_SubgroupID);
  Sums sums[kTokenTiles][kRowTiles];
  [[unroll]] for (int t = 0; t < kTokenTiles; ++t) {
    [[unroll]] for (int r = 0; r < kRowTiles; ++r) sums[t][r] = Sums(0);
  }
#else
  int part = thread;
  vec4 sums[kPartTokens];
  [[unroll]] for (int t = 0; t < kPartTokens; ++t) sums[t] = vec4(0);
#endif
  int token_part = part / kRowParts;
  int row_part = part % kRowParts;
  bool multiplies = token_part * kPartTokens < work.count;

  int steps = matrix.cols / kDepth;
  int first_step = steps * split / args.splits;
  int end_step = steps * (split + 1) / args.splits;
  ask_for(first_step);
  for (int step = first_step; step < end_step; ++step) {
    Piece pieces[kOwnPieces];
    [[unroll]] for (int i = 0; i < kOwnPieces; ++i) pieces[i] = next_pieces[i];
    [[unroll]] for (int i = 0; i < kOwnInputs; ++i) {
      int at = thread + i * kThreads;
      if (at < kBlockTokens * kStepOctets) block[at / kStepOctets * kStride + at % kStepOctets] = next_inputs[i];
    }
    if (kAsksEarly && step + 1 < end_step) ask_for(step + 1);
    [[unroll]] for (int i = 0; i < kOwnPieces; ++i) {
      int piece = thread / kBlockRows + i * kRowThreads;
      if (kStepPieces % kRowThreads != 0 && piece >= kStepPieces) continue;
      [[unroll]] for (int octet = 0; octet < kOctets; ++octet) {
        block[kFirstWeight + own_slot * kStride + piece * kOctets + octet] = decode_halves(pieces[i], own_row, octet);
      }
    }
    if (!kAsksEarly && step + 1 < end_step) ask_for(step + 1);
    barrier();

    if (multiplies) {
#ifdef COOPERATIVE
      [[unroll]] for (int octet = 0; octet < kStepOctets; octet += kK / 8) {
        Right rights[kRowTiles];
        [[unroll]] for (int r = 0; r < kRowTiles; ++r) {
          coopMatLoad(rights[r], block, kFirstWeight + (row_part * kPartRows + r * kN) * kStride + octet, kStride,
                      kByColumns);
        }
        [[unroll]] for (int t = 0; t < kTokenTiles; ++t) {
          Left left;
          coopMatLoad(left, block, (token_part * kPartTokens + t * kM) * kStride + octet, kStride, kByRows);
          [[unroll]] for (int r = 0; r < kRowTiles; ++r) sums[t][r] = coopMatMulAdd(left, rights[r], sums[t][r]);
        }
      }
#else
      for (int octet = 0; octet < kStepOctets; ++octet) {
        mat2x4 weights[4];
        [[unroll]] for (int r = 0; r < 4; ++r) {
          uvec4 halves = block[kFirstWeight + (row_part + r * kRowParts) * kStride + octet];
          weights[r] = mat2x4(from_halves(halves.xy), from_halves(halves.zw));
        }
        [[unroll]] for (int t = 0; t < kPartTokens; ++t) {
          uvec4 halves = block[(token_part * kPartTokens + t) * kStride + octet];
          mat2x4 values = mat2x4(from_halves(halves.xy), from_halves(halves.zw));
          [[unroll]] for (int r = 0; r < 4; ++r) {
            [[unroll]] for (int col = 0; col < 8; ++col) {
              sums[t][r] = fma(weights[r][col / 4][col % 4], values[col / 4][col % 4], sums[t][r]);
            }
          }
        }
      }
#endif
    }
    barrier();
  }

  int col = thread % width;
  int row = first_row + col;
  vec2 scales;
  vec2 biases = vec2(0);
  [[unroll]] for (int side = 0; side < 2; ++side) {
    MatrixView own = Matrices(args.matrices).at[first_entry + side * args.paired];
    scales[side] = own.global_scale / own.lift;
    if (split == 0 && row < matrix.rows) biases[side] = value_or(own.bias, row, 0);
  }
  [[dont_unroll]] for (int turn = 0; turn < kPartTokens / kM; ++turn) {
    [[unroll]] for (int t = 0; t < kPartTokens / kM; ++t) {
      if (t != turn || !multiplies) continue;
#ifdef COOPERATIVE
      [[unroll]] for (int r = 0; r < kRowTiles; ++r) {
        coopMatStore(sums[t][r], block, token_part * kM * kResultStride + (row_part * kPartRows + r * kN) / 4,
                     kResultStride, kByRows);
      }
#else
      block[token_part * kResultStride + row_part] = floatBitsToUint(sums[t]);
#endif
    }
    barrier();
    ivec2 places = ivec2(col, col + args.paired * width);
#ifndef COOPERATIVE
    places = places % kRowParts * 4 + places / kRowParts;
#endif
    for (int held = thread / width; held < kTokenParts * kM; held += kThreads / width) {
      int token = held / kM * kPartTokens + turn * kM + held % kM;
      if (token >= work.count || row >= matrix.rows) break;
      vec2 pair = vec2(result_at(held, places.x), result_at(held, places.y)) * scales * token_factors[token] + biases;
      int place = target_rows[token] * args.target_stride + matrix.first_output + row;
      if (args.splits > 1 && args.paired != 0) Floats(args.target).at[place + args.target_stride / 2] = pair.y;
      float earlier = args.accumulate != 0 ? Floats(args.target).at[place] : 0;
      Floats(args.target).at[place] = earlier + activate(args.activation, pair.x, pair.y);
    }
    barrier();
  }
}
