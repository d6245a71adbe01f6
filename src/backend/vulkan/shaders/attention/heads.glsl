// Normalizes and rotates heads, and writes keys and values to their pages. A subgroup takes a head, and keeps it in the
// shared array `fours`, which the shader declares. Heads are numbered through the queries, the keys and the values.

// Both round to the nearest, ties to even.
uvec2 to_bf16(vec4 values) {
  uvec4 bits = floatBitsToUint(values);
  uvec4 rounded = (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
  rounded = mix(rounded, uvec4(0x7FC0), greaterThan(bits & 0x7FFFFFFFu, uvec4(0x7F800000)));
  return rounded.xz | rounded.yw << 16;
}

uint to_e4m3(vec4 values) {
  vec4 sizes = min(abs(values), 448);
  uvec4 bits = floatBitsToUint(sizes) - (120u << 23);
  uvec4 codes = (bits + 0x7FFFFu + (bits >> 20 & 1u)) >> 20;
  codes = mix(codes, uvec4(roundEven(sizes * 512)), lessThan(sizes, vec4(1. / 64)));
  codes = codes & 0x7Fu | floatBitsToUint(values) >> 24 & 0x80u;
  return codes.x | codes.y << 8 | codes.z << 16 | codes.w << 24;
}

bool is_query(int head) { return head < layer.q_heads; }
bool is_value(int head) { return head >= layer.q_heads + layer.kv_heads; }
int kv_head_of(int head) { return is_query(head) ? head / group_size() : (head - layer.q_heads) % layer.kv_heads; }

ivec4 dims_of(int four) { return 4 * four + ivec4(0, 1, 2, 3); }

vec4 projected_four(int row, int head, int four) {
  Address source = args.projected;
  int first = row * args.projected_stride;
  if (is_query(head)) {
    first += head * layer.q_stride + (layer.latent_rank != 0 ? layer.q_stride - layer.head_dim : 0);
    if (4 * four < layer.latent_rank) {
      source = args.target;
      first = row * args.target_stride + head * layer.latent_rank;
    }
  } else if (layer.latent_rank != 0) {
    source = args.latents;
    first = row * args.latents_stride;
  } else {
    first += (is_value(head) ? layer.first_value : layer.first_key) + kv_head_of(head) * layer.head_dim;
  }
  vec4 values;
  [[unroll]] for (int at = 0; at < 4; ++at) {
    values[at] = Floats(source).at[first + min(4 * four + at, layer.head_dim - 1)];
  }
  return mix(vec4(0), values, lessThan(dims_of(four), ivec4(layer.head_dim)));
}

vec4 weights_four(HeadNorm norm, int four) {
  vec4 weights;
  [[unroll]] for (int at = 0; at < 4; ++at) {
    weights[at] = value_or(norm.weight, min(4 * four + at, layer.value_dim - 1), 1);
  }
  return weights;
}

// A latent key's norm covers only its latent.
bvec4 is_normalized(int four) { return lessThan(dims_of(four), ivec4(layer.value_dim)); }

float squares_of(vec4 values, int four) { return dot(mix(vec4(0), values, is_normalized(four)), values); }

void normalize_head(HeadNorm norm, int start, float squares, vec4 first_weights) {
  float factor = inversesqrt(subgroupAdd(squares) / layer.value_dim + norm.epsilon);
  for (int four = int(gl_SubgroupInvocationID); four < layer.stride / 4; four += kSubgroup) {
    vec4 weights = four < kSubgroup ? first_weights : weights_four(norm, four);
    fours[start + four] *= mix(vec4(1), factor * weights, is_normalized(four));
  }
}

int rotary_position(int row, int position, int pair) {
  if (layer.by_axis == 0) return position;
  RowView view = RowViews(args.step.rows).at[row];
  float axis = Floats(layer.frequencies).at[layer.pairs + pair];
  return position + (axis == 0 ? view.time_shift : axis == 1 ? view.row_shift : view.column_shift);
}

// Every subgroup calls this together, even one that is not `wanted`. Each lane may then read every so many fours.
void prepare_head(int row, int position, int head, int start, bool wanted) {
  int lane = int(gl_SubgroupInvocationID);
  HeadNorm norm = is_query(head) ? layer.q_norm : is_value(head) ? layer.v_norm : layer.k_norm;
  // These are seldom in a cache, so the wait for them starts now.
  float first_frequency = value_or(layer.frequencies, min(lane, layer.pairs - 1), 0);
  vec4 first_weights = weights_four(norm, lane);
  float squares = 0;
  for (int four = lane; wanted && four < layer.stride / 4; four += kSubgroup) {
    squares += squares_of(fours[start + four] = projected_four(row, head, four), four);
  }
  bool normalizes = wanted && norm.enabled != 0;
  if (normalizes && layer.norm_after_rotary == 0) normalize_head(norm, start, squares, first_weights);
  barrier();
  for (int pair = lane; wanted && !is_value(head) && pair < layer.pairs; pair += kSubgroup) {
    float frequency = pair == lane ? first_frequency : Floats(layer.frequencies).at[pair];
    vec2 turn = cos_and_sin(float(rotary_position(row, position, pair)) * frequency) * layer.amplitude;
    int dim = layer.adjacent != 0 ? 2 * pair : pair < layer.partner_offset ? pair : pair + layer.partner_offset;
    int first = 4 * start + layer.first_rotated + dim;
    int second = first + (layer.adjacent != 0 ? 1 : layer.partner_offset);
    vec2 point = vec2(fours[first / 4][first % 4], fours[second / 4][second % 4]);
    fours[first / 4][first % 4] = point.x * turn.x - point.y * turn.y;
    fours[second / 4][second % 4] = point.y * turn.x + point.x * turn.y;
  }
  barrier();
  if (!normalizes || layer.norm_after_rotary == 0) return;
  squares = 0;
  for (int four = lane; four < layer.stride / 4; four += kSubgroup) squares += squares_of(fours[start + four], four);
  normalize_head(norm, start, squares, first_weights);
}

float query_factor(int position) {
  int periods = layer.temperature_period == 0 ? 0 : (position + layer.temperature_offset) / layer.temperature_period;
  return layer.score_scale * layer.key_scale * kCacheUnit * (1 + layer.temperature_gain * log_one_plus(periods));
}

// Its bits are those of a NaN if any value's are.
float head_peak(int start) {
  uvec4 peaks = uvec4(0);
  for (int four = int(gl_SubgroupInvocationID); four < layer.stride / 4; four += kSubgroup) {
    peaks = max(peaks, floatBitsToUint(fours[start + four]) & 0x7FFFFFFFu);
  }
  return uintBitsToFloat(subgroupMax(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))));
}

void write_cache(HeadPages pages, int position, int head, int start) {
  Address to = key_address(pages, position) + (is_value(head) ? pages.value_offset : 0);
  float scale = is_value(head) ? layer.value_scale : layer.key_scale;
  for (int four = int(gl_SubgroupInvocationID); four < layer.stride / 4; four += kSubgroup) {
    if (kCache == kFloatCache) CachedFloats(to).at[four] = fours[start + four];
    if (kCache == kBf16Cache) CachedBf16s(to).at[four] = to_bf16(fours[start + four]);
    if (kCache == kFp8Cache) CachedFp8s(to).at[four] = to_e4m3(fours[start + four] / scale);
  }
  if (kCache != kBf16Cache) return;
  float peak = head_peak(start);
  if (subgroupElect() && is_finite(peak)) {
    atomicMax(Words(layer.peaks).at[is_value(head) ? 1 : 0], floatBitsToUint(peak));
  }
}
