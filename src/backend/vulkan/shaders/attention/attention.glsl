// What the attention shaders share: masks, the places of queries, keys and values, and the end of the softmax.

PUSHED(AttentionArgs, layer)
ARRAY(AttentionLayers, AttentionLayer, 8);
SHARED_ARRAY(CachedFloats, vec4, 16);
SHARED_ARRAY(CachedBf16s, uvec2, 8);
SHARED_ARRAY(CachedFp8s, uint, 4);

layout(constant_id = 3) const int kCache = kBf16Cache;
const int kElementBytes = kCache == kFloatCache ? 4 : kCache == kBf16Cache ? 2 : 1;
// The factor that widen_four() leaves out.
const float kCacheUnit = kCache == kFp8Cache ? 256.0 : 1.0;

// MaskKind, in its order.
const int kChunked = 2;
const int kBidirectional = 3;

AttentionLayer layer;

int group_size() { return layer.q_heads / layer.kv_heads; }

// The first and the last position.
ivec2 visible(RowView view) {
  int position = view.position;
  int first = 0;
  if (layer.span != 0) first = layer.mask == kChunked ? position / layer.span * layer.span : position - layer.span + 1;
  int last = position + (layer.sees_whole_images != 0 ? view.ahead : 0);
  return ivec2(max(first, 0), layer.mask == kBidirectional ? view.end - 1 : last);
}

// Where one KV head of one sequence is.
struct HeadPages {
  int table_start;
  Address offset;
  int value_offset;  // in bytes, from the key
};

HeadPages head_pages(int row, int kv_head) {
  int value_offset = layer.latent_rank != 0 ? 0 : kPageTokens * layer.stride * kElementBytes;
  int head_bytes = kPageTokens * layer.stride * kElementBytes + value_offset;
  int table = row * args.step.tables + layer.first_table + kv_head / layer.part_heads;
  return HeadPages(Ints(args.step.table_starts).at[table], layer.cache_offset + kv_head % layer.part_heads * head_bytes,
                   value_offset);
}

Address key_address(HeadPages pages, int position) {
  return Addresses(args.step.pages).at[pages.table_start + (position >> 4)] + pages.offset +
         uint((position & kPageTokens - 1) * layer.stride * kElementBytes);
}

uvec4 load_four(Address values, int four) {
  if (kCache == kFloatCache) return floatBitsToUint(CachedFloats(values).at[four]);
  return kCache == kBf16Cache ? uvec4(CachedBf16s(values).at[four], 0, 0) : uvec4(CachedFp8s(values).at[four], 0, 0, 0);
}

vec4 widen_four(uvec4 bits) {
  return kCache == kFloatCache ? uintBitsToFloat(bits) : kCache == kBf16Cache ? from_bf16(bits.xy) : from_e4m3(bits.x);
}

// A KV head's queries are numbered by row, and then by head.
int query_number(int row, int head) { return row * group_size() + head % group_size(); }
int scale_place(int kv_head, int query) { return kv_head * args.step.row_count * group_size() + query; }
int query_place(int kv_head, int query, int dim) {
  return scale_place(kv_head * (layer.stride / 16) + dim / 16, query) * 16 + dim % 16;
}

// What a head's weighted values are multiplied by, given its largest score and the sum of its weights.
float output_factor(int head, float largest, float total) {
  total += exp(min(value_or(layer.sinks, head, kLowest) - largest, 80));
  return layer.value_scale * kCacheUnit / total;
}

vec4 gate_factors(int row, int head, int four) {
  Floats gates = Floats(args.projected +
                        Address(row * args.projected_stride + layer.first_gate + head * layer.gate_head_stride) * 4);
  vec4 factors;
  [[unroll]] for (int at = 0; at < 4; ++at) {
    factors[at] = gates.at[min(4 * four + at, layer.value_dim - 1) * layer.gate_dim_stride];
  }
  [[unroll]] for (int at = 0; at < 4; ++at) {
    factors[at] = layer.sigmoid_gate != 0 ? sigmoid(factors[at]) : softplus(factors[at]);
    if (layer.gate_dim_stride == 0) return vec4(factors.x);
  }
  return factors;
}

void write_outputs(int row, int head, int four, vec4 values) {
  if (layer.first_gate != kAbsent) values *= gate_factors(row, head, four);
  int place = row * args.target_stride + head * layer.value_dim + 4 * four;
  if (layer.value_dim % 4 == 0) {
    Float4s(args.target).at[place / 4] = values;
    return;
  }
  for (int at = 0; at < min(4, layer.value_dim - 4 * four); ++at) Floats(args.target).at[place + at] = values[at];
}

// In fours.
int partial_place(int item, int head, int split) {
  return ((item * layer.q_heads + head) * args.splits + split) * (1 + divide_up(layer.value_dim, 4));
}
