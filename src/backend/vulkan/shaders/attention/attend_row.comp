#version 460
// Attention for one row, in float32, with split-KV. A workgroup takes some heads that share their keys (GQA), and one
// split of the positions, a block at a time. The last to end merges the splits. Decoding uses this, and so do prompts
// without cooperative matrices.
#include "common.glsl"
#include "formulas.glsl"
#include "attention.glsl"

layout(constant_id = 4) const int kHeads = 4;
layout(constant_id = 5) const int kKeyFours = 32;
layout(constant_id = 6) const int kValueFours = 32;  // at most kThreads
// If each sequence has one row, and one workgroup all of a KV head's queries, that prepares them itself.
layout(constant_id = 7) const int kPrepares = 0;
layout(constant_id = 8) const int kSplits = 1;  // whether there are several

layout(buffer_reference, std430, buffer_reference_align = 16) devicecoherent buffer Partials { vec4 at[]; };

// For the scores, neighbouring lanes share a key. For the values, a thread takes four dimensions of some positions.
const int kKeyLanes = kThreads / kKeyBlock;
const int kSlices = kThreads / kValueFours > kKeyBlock ? kKeyBlock : kThreads / kValueFours;
const int kOwnValues = (kKeyBlock + kSlices - 1) / kSlices;
// The loads that a thread has under way.
const int kMaxBatch = kSoftware != 0 ? 2 : kCache == kFloatCache || kHeads > 4 ? 8 : 16;
const int kValueBatch = kOwnValues < kMaxBatch ? kOwnValues : kMaxBatch;
uvec4 value_batch[kValueBatch];

// The queries and any new key and value, and at the end the slices' sums.
const int kRoundHeads = kHeads < 4 ? kHeads : 4;
const int kQuerySize = (kHeads + 2 * kPrepares) * kKeyFours;
const int kSumsSize = kRoundHeads * kSlices * kValueFours;
shared vec4 fours[kQuerySize > kSumsSize ? kQuerySize : kSumsSize];
shared float weights[kHeads][kKeyBlock];
shared Address keys[2][kKeyBlock];
shared float largest[kHeads];
shared float totals[kHeads];
shared float decays[kHeads];
shared int arrivals;

#include "heads.glsl"

// The split that holds the row's own position also writes its key and value.
void prepare_heads(int row, int position, int kv_head, HeadPages pages, bool writes) {
  for (int first = 0; first < kHeads + 2; first += kSubgroups) {
    int slot = first + int(gl_SubgroupID);
    int head = slot < kHeads ? kv_head * kHeads + slot : layer.q_heads + (slot - kHeads) * layer.kv_heads + kv_head;
    bool wanted = slot < kHeads + (writes ? 2 : 0);
    prepare_head(row, position, head, slot * kKeyFours, wanted);
    if (slot < kHeads) {
      float factor = query_factor(position);
      for (int four = int(gl_SubgroupInvocationID); four < kKeyFours; four += kSubgroup) {
        fours[slot * kKeyFours + four] *= factor;
      }
    } else if (wanted) {
      write_cache(pages, position, head, slot * kKeyFours);
    }
  }
  share_memory();
}

void load_queries(int row, int kv_head, int first_head, int heads) {
  for (int at = thread_index(); at < kQuerySize; at += kThreads) {
    int query = query_number(row, first_head + min(at / kKeyFours, heads - 1));
    int place = query_place(kv_head, query, at % kKeyFours * 4) / 4;
    fours[at] = args.query_scales == 0 ? Float4s(args.queries).at[place]
                                       : from_halves(Word2s(args.queries).at[place]) *
                                             value_or(args.query_scales, scale_place(kv_head, query), 1);
  }
}

void score_block(Address key, bool seen) {
  float scores[kHeads];
  [[unroll]] for (int head = 0; head < kHeads; ++head) scores[head] = 0;
  const int kOwnFours = kKeyFours / kKeyLanes;
  const int kBatch = kOwnFours % kMaxBatch == 0 ? kMaxBatch
                     : kSoftware != 0           ? 1
                     : kOwnFours % 8 == 0       ? 8
                     : kOwnFours % 4 == 0       ? 4
                                                : 1;
  for (int done = 0; done < kOwnFours; done += kBatch) {
    int first = done * kKeyLanes + thread_index() % kKeyLanes;
    uvec4 batch[kBatch];
    [[unroll]] for (int i = 0; i < kBatch; ++i) batch[i] = load_four(key + 4 * kElementBytes * first, i * kKeyLanes);
    [[unroll]] for (int i = 0; i < kBatch; ++i) {
      vec4 values = widen_four(batch[i]);
      [[unroll]] for (int head = 0; head < kHeads; ++head) {
        vec4 query = fours[head * kKeyFours + first + i * kKeyLanes];
        [[unroll]] for (int at = 0; at < 4; ++at) scores[head] = fma(query[at], values[at], scores[head]);
      }
    }
  }
  [[unroll]] for (int head = 0; head < kHeads; ++head) {
    [[unroll]] for (int lanes = 1; lanes < kKeyLanes; lanes *= 2) {
      scores[head] += subgroupShuffleXor(scores[head], lanes);
    }
    if (thread_index() % kKeyLanes == 0) weights[head][thread_index() / kKeyLanes] = seen ? scores[head] : kLowest;
  }
}

void load_values(int turn, int first, int offset) {
  [[unroll]] for (int i = 0; i < kValueBatch; ++i) {
    value_batch[i] =
        load_four(keys[turn][min(first + i * kSlices, kKeyBlock - 1)] + offset, thread_index() % kValueFours);
  }
}

// The online softmax. A subgroup takes a head.
void weigh_block(int count) {
  int lane = int(gl_SubgroupInvocationID);
  for (int head = int(gl_SubgroupID); head < kHeads; head += kSubgroups) {
    float earlier = largest[head];
    float most = earlier;
    for (int key = lane; key < count; key += kSubgroup) {
      most = max(most, weights[head][key] = capped(weights[head][key], layer.score_cap));
    }
    most = subgroupMax(most);
    float total = 0;
    for (int key = lane; key < kKeyBlock; key += kSubgroup) {
      total += weights[head][key] = exp(weights[head][key] - most);
    }
    total = subgroupAdd(total);
    if (lane != 0) continue;
    decays[head] = earlier == most ? 1 : exp(earlier - most);
    totals[head] = totals[head] * decays[head] + total;
    largest[head] = most;
  }
}

// Whether the other splits have all left their results. None waits, as Vulkan does not promise that they run together.
bool arrives_last(int splits) {
  share_memory();
  if (thread_index() == 0) {
    int place = workgroup().z * int(gl_NumWorkGroups.x) + workgroup().x;
    arrivals = 1 + atomicAdd(Ints(args.arrivals).at[place], 1, gl_ScopeDevice, gl_StorageSemanticsBuffer,
                             gl_SemanticsAcquireRelease);
    if (arrivals == splits) Ints(args.arrivals).at[place] = 0;
  }
  share_memory();
  return arrivals == splits;
}

vec4 merge_splits(int head, int four, int splits) {
  // Loading a batch before using any of it overlaps the waits.
  const int kBatch = kSoftware != 0 ? 2 : 10;
  float most = kLowest;
  float total = 0;
  vec4 sums = vec4(0);
  for (int first = 0; first < splits; first += kBatch) {
    vec2 softmaxes[kBatch];
    vec4 values[kBatch];
    float earlier = most;
    [[unroll]] for (int i = 0; i < kBatch; ++i) {
      int place = partial_place(workgroup().z, head, min(first + i, splits - 1));
      softmaxes[i] = Partials(args.partials).at[place].xy;
      values[i] = Partials(args.partials).at[place + 1 + four];
    }
    [[unroll]] for (int i = 0; i < kBatch; ++i) most = max(most, softmaxes[i].x);
    total *= exp(earlier - most);
    sums *= exp(earlier - most);
    [[unroll]] for (int i = 0; i < kBatch; ++i) {
      float weight = first + i < splits ? exp(softmaxes[i].x - most) : 0;
      total += weight * softmaxes[i].y;
      sums += weight * values[i];
    }
  }
  return sums * output_factor(head, most, total);
}

void main() {
  layer = AttentionLayers(args.layer).at[0];
  int thread = thread_index();
  int item = workgroup().z;
  int split = workgroup().y;
  int row = kPrepares != 0 ? item : mapped(args.items, item);
  int head_blocks = divide_up(group_size(), kHeads);
  int kv_head = workgroup().x / head_blocks;
  int first_head = kv_head * group_size() + workgroup().x % head_blocks * kHeads;
  int heads = min(kHeads, (kv_head + 1) * group_size() - first_head);
  RowView view = RowViews(args.step.rows).at[row];
  HeadPages pages = head_pages(row, kv_head);
  ivec2 range = visible(view);
  int length = divide_up(range.y + 1 - range.x, args.splits * kKeyBlock) * kKeyBlock;
  int start = range.x + split * length;
  int end = min(start + length, range.y + 1);
  if (start >= end) return;
  // Positions past the end repeat the last, with no weight, as their own slots may hold NaN.
  Address next_key = key_address(pages, min(start + thread % kKeyBlock, end - 1));

  if (kPrepares == 0) {
    load_queries(row, kv_head, first_head, heads);
  } else {
    prepare_heads(row, view.position, kv_head, pages, layer.written_heads != 0 && end > view.position);
  }
  if (thread < kHeads) {
    largest[thread] = kLowest;
    totals[thread] = 0;
  }
  int slice = thread / kValueFours;
  vec4 sums[kHeads];
  [[unroll]] for (int head = 0; head < kHeads; ++head) sums[head] = vec4(0);

  // A block waits for memory once: its addresses come a block ahead, and its first values with its keys.
  for (int first = start, turn = 0; first < end; first += kKeyBlock, turn ^= 1) {
    if (thread < kKeyBlock) keys[turn][thread] = next_key;
    barrier();
    if (thread < kKeyBlock) next_key = key_address(pages, min(first + kKeyBlock + thread, end - 1));
    load_values(turn, slice, pages.value_offset);
    score_block(keys[turn][thread / kKeyLanes], first + thread / kKeyLanes < end);
    barrier();
    weigh_block(min(kKeyBlock, end - first));
    barrier();
    [[unroll]] for (int head = 0; head < kHeads; ++head) sums[head] *= decays[head];
    for (int done = 0; done < kOwnValues; done += kValueBatch) {
      int own = slice + done * kSlices;
      if (done != 0) load_values(turn, own, pages.value_offset);
      [[unroll]] for (int i = 0; i < kValueBatch; ++i) {
        if ((kKeyBlock % (kValueBatch * kSlices) != 0 || kSlices * kValueFours != kThreads) &&
            own + i * kSlices >= kKeyBlock)
          continue;
        vec4 values = widen_four(value_batch[i]);
        [[unroll]] for (int head = 0; head < kHeads; ++head) sums[head] += weights[head][own + i * kSlices] * values;
      }
    }
  }

  [[unroll]] for (int done = 0; done < kHeads; done += kRoundHeads) {
    barrier();
    [[unroll]] for (int head = 0; head < kRoundHeads; ++head) {
      if (slice < kSlices && done + head < kHeads) fours[head * kSlices * kValueFours + thread] = sums[done + head];
    }
    barrier();
    for (int at = thread; at < min(kRoundHeads, heads - done) * kValueFours; at += kThreads) {
      int head = done + at / kValueFours;
      int four = at % kValueFours;
      vec4 sum = vec4(0);
      for (int other = 0; other < kSlices; ++other) {
        sum += fours[((head - done) * kSlices + other) * kValueFours + four];
      }
      if (kSplits == 0) {
        write_outputs(row, first_head + head, four,
                      sum * output_factor(first_head + head, largest[head], totals[head]));
        continue;
      }
      int place = partial_place(item, first_head + head, split);
      Partials(args.partials).at[place + 1 + four] = sum;
      if (four == 0) Partials(args.partials).at[place] = vec4(largest[head], totals[head], 0, 0);
    }
  }
  int splits = divide_up(range.y + 1 - range.x, length);
  if (kSplits == 0 || !arrives_last(splits)) return;
  for (int at = thread; at < heads * kValueFours; at += kThreads) {
    int head = first_head + at / kValueFours;
    write_outputs(row, head, at % kValueFours, merge_splits(head, at % kValueFours, splits));
  }
}
