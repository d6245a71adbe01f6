#version 460
// FlashAttention on cooperative matrices. A workgroup takes kPromptTile queries of one KV head, kM for each subgroup,
// and some dimensions of their values. Keys and values pass through shared memory in chunks, so that any head fits.
//
// Vulkan does not say which lane holds which element of a matrix. So the scores go through shared memory for the
// softmax, and the sums are rescaled by a matrix that repeats each query's factor.
#include "common.glsl"
#include "matrices.glsl"
#include "formulas.glsl"
#include "attention.glsl"

ARRAY(PromptTiles, PromptTile, 4);

layout(constant_id = 4) const int kKeyDims = 128;
layout(constant_id = 5) const int kValueDims = 128;  // of this workgroup
layout(constant_id = 6) const int kKeys = 64;        // in a block; at most kChunkDims

const int kChunkDims = 64;
const int kKeyChunks = (kKeyDims + kChunkDims - 1) / kChunkDims;
const int kValueChunks = (kValueDims + kChunkDims - 1) / kChunkDims;
const int kChunkOctets = kChunkDims / 8;
const int kOwnOctets = kKeys * kChunkOctets / kThreads;
const int kQueryLanes = kSubgroup / kM;
const int kOwnScores = kKeys / 8 / kQueryLanes;  // in octets

// A query's line holds its scores; then its weights as halves, and its factor from kFactorsAt; and at last its results.
const int kChunkStride = kChunkOctets + 1;
const int kLineStride = kChunkDims / 4 + 1;
const int kFactorsAt = kKeys / 8;
shared uvec4 chunk[kKeys * kChunkStride];
shared uvec4 lines[kPromptTile * kLineStride];

HeadPages pages;
ivec2 range;  // of all the workgroup's queries
uvec4 fetched[kOwnOctets];

// Slots outside the range may hold NaN, so they become zeros.
void fetch(int first_position, int offset, int first_dim) {
  int octet = first_dim / 8 + thread_index() % kChunkOctets;
  [[unroll]] for (int i = 0; i < kOwnOctets; ++i) {
    int position = first_position + (thread_index() + i * kThreads) / kChunkOctets;
    fetched[i] = uvec4(0);
    if (position > range.y || octet >= kKeyDims / 8) continue;
    Address values = key_address(pages, position) + offset;
    if (kCache == kBf16Cache) fetched[i] = Word4s(values).at[octet];
    if (kCache == kFp8Cache) fetched[i].xy = Word2s(values).at[octet];
  }
}

void share_fetched(float lift) {
  barrier();
  [[unroll]] for (int i = 0; i < kOwnOctets; ++i) {
    int at = thread_index() + i * kThreads;
    mat2x4 values = kCache == kBf16Cache ? mat2x4(from_bf16(fetched[i].xy), from_bf16(fetched[i].zw))
                                         : mat2x4(from_e4m3(fetched[i].x), from_e4m3(fetched[i].y));
    chunk[at / kChunkOctets * kChunkStride + at % kChunkOctets] = to_halves(values * lift);
  }
  barrier();
}

float lift_of(int peak) { return kCache == kFp8Cache ? 256 : lift_to(13, Floats(layer.peaks).at[peak]); }

void main() {
  layer = AttentionLayers(args.layer).at[0];
  PromptTile tile = PromptTiles(args.items).at[workgroup().z];
  int group = group_size();
  int first_query = workgroup().x * kPromptTile;
  int queries = min(kPromptTile, tile.rows * group - first_query);
  if (queries <= 0) return;
  int kv_head = workgroup().y % layer.kv_heads;
  int first_dim = workgroup().y / layer.kv_heads * kValueDims;
  RowViews views = RowViews(args.step.rows);
  pages = head_pages(tile.first_row, kv_head);
  range = ivec2(visible(views.at[tile.first_row + first_query / group]).x,
                visible(views.at[tile.first_row + (first_query + queries - 1) / group]).y);
  float key_lift = lift_of(0);
  float value_lift = lift_of(layer.latent_rank != 0 ? 0 : 1);

  int first_line = int(gl_SubgroupID) * kM;
  int lane = int(gl_SubgroupInvocationID);
  int own_line = (first_line + lane % kM) * kLineStride;
  int own_query = first_query + min(first_line + lane % kM, queries - 1);
  int own_share = lane / kM;
  ivec2 own_range = visible(views.at[tile.first_row + own_query / group]);
  int first_number = tile.first_row * group;
  float score_factor = Floats(args.query_scales).at[scale_place(kv_head, first_number + own_query)] / key_lift;
  float largest = kLowest / 2;  // above a masked score, which so has no weight
  float total = 0;
  Sums sums[kValueDims / kN];
  [[unroll]] for (int n = 0; n < kValueDims / kN; ++n) sums[n] = Sums(0);

  fetch(range.x, 0, 0);
  for (int first = range.x; first <= range.y; first += kKeys) {
    Sums scores[kKeys / kN];
    [[unroll]] for (int n = 0; n < kKeys / kN; ++n) scores[n] = Sums(0);
    [[dont_unroll]] for (int c = 0; c < kKeyChunks; ++c) {
      share_fetched(key_lift);
      bool last = c + 1 == kKeyChunks;
      fetch(first, last ? pages.value_offset : 0, last ? first_dim : (c + 1) * kChunkDims);
      for (int dim = 0; dim < kChunkDims; dim += kK) {
        if (kKeyDims % kChunkDims != 0 && c * kChunkDims + dim >= kKeyDims) continue;
        Left left;
        int place = query_place(kv_head, first_number + first_query + first_line, c * kChunkDims + dim);
        coopMatLoad(left, Word4s(args.queries).at, place / 8, 2, kByRows);
        [[unroll]] for (int n = 0; n < kKeys / kN; ++n) {
          Right right;
          coopMatLoad(right, chunk, n * kN * kChunkStride + dim / 8, kChunkStride, kByColumns);
          scores[n] = coopMatMulAdd(left, right, scores[n]);
        }
      }
    }
    [[unroll]] for (int n = 0; n < kKeys / kN; ++n) {
      coopMatStore(scores[n], lines, first_line * kLineStride + n * kN / 4, kLineStride, kByRows);
    }
    subgroupBarrier();

    vec4 own[2 * kOwnScores];
    [[unroll]] for (int i = 0; i < 2 * kOwnScores; ++i) {
      own[i] = uintBitsToFloat(lines[own_line + own_share * 2 * kOwnScores + i]) * score_factor;
    }
    if (layer.score_cap != 0) {
      [[unroll]] for (int i = 0; i < 2 * kOwnScores; ++i) {
        own[i] = layer.score_cap * (1 - 2 / (1 + exp(min(own[i] * (2 / layer.score_cap), 80))));
      }
    }
    if (first < own_range.x || first + kKeys - 1 > own_range.y) {
      [[unroll]] for (int i = 0; i < 2 * kOwnScores; ++i) {
        ivec4 positions = first + 4 * (own_share * 2 * kOwnScores + i) + ivec4(0, 1, 2, 3);
        own[i] = mix(vec4(kLowest), own[i], equal(clamp(positions, own_range.x, own_range.y), positions));
      }
    }
    vec4 peaks = vec4(largest);
    [[unroll]] for (int i = 0; i < 2 * kOwnScores; ++i) peaks = max(peaks, own[i]);
    float most = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    [[unroll]] for (int lanes = kM; lanes < kSubgroup; lanes *= 2) most = max(most, subgroupShuffleXor(most, lanes));
    float decay = exp(largest - most);
    largest = most;
    total *= decay;
    subgroupBarrier();
    [[unroll]] for (int i = 0; i < kOwnScores; ++i) {
      // Lifted, so that the many small weights of a long context stay within the range of halves.
      mat2x4 weights = mat2x4(exp(own[2 * i] - most), exp(own[2 * i + 1] - most));
      total += dot(weights[0] + weights[1], vec4(1));
      lines[own_line + own_share * kOwnScores + i] = to_halves(weights * 16384);
    }
    for (int at = own_share; at < kN / 4; at += kQueryLanes) {
      lines[own_line + kFactorsAt + at] = uvec4(floatBitsToUint(decay));
    }
    subgroupBarrier();

    Sums decays;
    coopMatLoad(decays, lines, first_line * kLineStride + kFactorsAt, kLineStride, kByRows);
    [[unroll]] for (int n = 0; n < kValueDims / kN; ++n) sums[n] = sums[n] * decays;
    [[unroll]] for (int c = 0; c < kValueChunks; ++c) {
      share_fetched(value_lift);
      if (c + 1 == kValueChunks) {
        fetch(first + kKeys, 0, 0);
      } else {
        fetch(first, pages.value_offset, first_dim + (c + 1) * kChunkDims);
      }
      for (int key = 0; key < kKeys; key += kK) {
        Left left;
        coopMatLoad(left, lines, first_line * kLineStride + key / 8, kLineStride, kByRows);
        [[unroll]] for (int n = 0; n < kChunkDims / kN; ++n) {
          int sum = c * (kChunkDims / kN) + n;
          if (sum >= kValueDims / kN) continue;
          Right right;
          coopMatLoad(right, chunk, key * kChunkStride + n * kN / 8, kChunkStride, kByRows);
          sums[sum] = coopMatMulAdd(left, right, sums[sum]);
        }
      }
    }
  }

  [[unroll]] for (int lanes = kM; lanes < kSubgroup; lanes *= 2) total += subgroupShuffleXor(total, lanes);
  float factor = output_factor(kv_head * group + own_query % group, largest, total) / (16384 * value_lift);
  [[dont_unroll]] for (int c = 0; c < kValueChunks; ++c) {
    subgroupBarrier();
    [[unroll]] for (int n = 0; n < kValueDims / kN; ++n) {
      if (n * kN / kChunkDims != c) continue;
      coopMatStore(sums[n], lines, first_line * kLineStride + n * kN % kChunkDims / 4, kLineStride, kByRows);
    }
    subgroupBarrier();
    for (int at = lane; at < kM * kChunkDims / 4; at += kSubgroup) {
      int line = at / (kChunkDims / 4);
      int four = at % (kChunkDims / 4);
      int dim = c * kChunkDims + 4 * four;
      int query = first_query + first_line + line;
      vec4 values = uintBitsToFloat(lines[(first_line + line) * kLineStride + four]) * subgroupShuffle(factor, line);
      if (first_line + line < queries && dim < kValueDims && first_dim + dim < layer.value_dim) {
        write_outputs(tile.first_row + query / group, kv_head * group + query % group, (first_dim + dim) / 4, values);
      }
    }
  }
}
