#include "backend/vulkan/ops/attention.h"

#include <algorithm>

#include "backend/formulas.h"

namespace nibble::vulkan {
namespace {

constexpr int kMaxHeads = 8;  // of a workgroup that takes one row
constexpr int kMaxKeySplits = 64;
constexpr int kMaxSplitLength = 4096;  // so that a long sequence among short ones does not end long after them

int64_t most_visible(const AttentionLayer& layer, const UploadedStep& step) {
  const bool windowed = layer.span != 0 && layer.mask != static_cast<int>(MaskKind::bidirectional);
  return windowed ? std::min(layer.span, step.context) : step.context;
}

int64_t work_for_a_row(const AttentionLayer& layer, const UploadedStep& step) {
  return most_visible(layer, step) * layer.q_heads * (layer.head_dim + layer.value_dim);
}

// Calls run(first, count) for as many items at a time as one submission may take.
template <class Run>
void in_bounded_runs(Commands& commands, int items, int64_t work, const Run& run) {
  const auto most = static_cast<int>(std::clamp<int64_t>(kMaxSubmittedWork / work, 1, kMaxWorkgroups));
  for (int first = 0; first < items; first += most) {
    const int count = std::min(most, items - first);
    commands.spend(count * work);
    run(first, count);
  }
}

}  // namespace

Attention::Attention(const Device& device, const Program& program, const Storage& storage, const Matmul& matmul,
                     const ScratchSizes& sizes, const Place& mixer)
    : device_(device),
      program_(program),
      storage_(storage),
      matmul_(matmul),
      partial_bytes_(sizes.partial_sums),
      queries_(mixer),
      query_scales_(gpu_.allocate(sizes.query_scales, "queries")),
      latents_(gpu_.allocate(sizes.latents, "latent attention")),
      arrivals_(gpu_.upload<int>(std::vector<int>(sizes.query_scales / kWordBytes))),
      peaks_(gpu_.upload<float>(std::vector<float>(2 * program.caches.size()))) {
  for (const AttentionOp* op : program.all<AttentionOp>()) layers_.emplace(op, prepare(*op));
  for (const LatentAttentionOp* op : program.all<LatentAttentionOp>()) layers_.emplace(op, prepare(*op));
  for (auto& [op, layer] : layers_) layer.address = gpu_.upload<AttentionLayer>({&layer.view, 1});
}

Attention::Layer Attention::describe_cache(CacheRef ref, const Rotary& rotary, VectorRef frequencies) const {
  const KvCache& cache = program_.caches[ref];
  const bool latent = cache.latent_rank != 0;
  const float value_scale = latent ? cache.key_scale : cache.value_scale;
  return {.view = {.cache_offset = static_cast<Address>(device_.pool.shape.offset_of(cache)),
                   .peaks = peaks_ + 2 * kWordBytes * ref,
                   .frequencies = storage_.values(frequencies),
                   .kv_heads = cache.kv_heads,
                   .head_dim = cache.head_dim,
                   .value_dim = latent ? cache.latent_rank : cache.head_dim,
                   .stride = head_stride(cache.head_dim),
                   .latent_rank = cache.latent_rank,
                   .first_table = cache.group,
                   .part_heads = cache.part_heads(),
                   .first_gate = kAbsent,
                   .first_rotated = cache.latent_rank,
                   .pairs = rotary.pairs,
                   .adjacent = rotary.adjacent ? 1 : 0,
                   .partner_offset = rotary.partner_offset,
                   .amplitude = rotary.amplitude,
                   .key_scale = cache.fp8 ? cache.key_scale : 1,
                   .value_scale = cache.fp8 ? value_scale : 1},
          .cache = cache.fp8                                 ? kFp8Cache
                   : device_.precision == Precision::float32 ? kFloatCache
                                                             : kBf16Cache};
}

Attention::Layer Attention::prepare(const AttentionOp& op) const {
  const AttentionMath& math = op.math;
  Layer layer = describe_cache(op.cache, math.rotary, op.frequencies);
  layer.view.written_heads = math.kv_source == KvSource::other_layer ? 0 : 2 * math.kv_heads;
  AttentionLayer& view = layer.view;
  view.sinks = storage_.values(op.sinks);
  view.q_norm = storage_.norm(op.q_norm);
  view.k_norm = storage_.norm(op.k_norm);
  view.v_norm = storage_.norm(op.v_norm);
  view.q_heads = math.q_heads;
  view.q_stride = math.q_stride();
  view.first_key = math.q_width();
  view.first_value = math.q_width() + math.v_width();
  if (math.gate != OutputGate::none) {
    view.first_gate = gate_column(math, 0, 0);
    view.gate_head_stride = gate_column(math, 1, 0) - view.first_gate;
    view.gate_dim_stride = gate_column(math, 0, 1) - view.first_gate;
  }
  view.sigmoid_gate = math.sigmoid_gate ? 1 : 0;
  view.mask = static_cast<int>(math.mask.kind);
  view.span = math.mask.span;
  view.by_axis = math.rotary.by_axis ? 1 : 0;
  view.sees_whole_images = math.sees_whole_images ? 1 : 0;
  view.norm_after_rotary = math.norm_after_rotary ? 1 : 0;
  view.temperature_period = math.temperature_period;
  view.temperature_offset = math.temperature_offset;
  view.temperature_gain = math.temperature_gain;
  view.score_scale = math.score_scale;
  view.score_cap = math.score_cap;
  return layer;
}

Attention::Layer Attention::prepare(const LatentAttentionOp& op) const {
  const LatentMath& math = op.math;
  Layer layer = describe_cache(op.cache, math.rotary, op.frequencies);
  layer.view.written_heads = 1;
  layer.key_ups = by_head(gpu_, storage_.matrices_of(op.key_ups), math.query_dim(), math.rank);
  layer.value_ups = by_head(gpu_, storage_.matrices_of(op.value_ups), math.rank, math.value_dim);
  layer.view.k_norm = storage_.norm(op.norm);
  layer.view.q_heads = math.heads;
  layer.view.q_stride = math.query_dim();
  layer.view.score_scale = math.score_scale;
  return layer;
}

void Attention::run(Commands& commands, const AttentionOp& op, const UploadedStep& step) const {
  const Rows& projected = storage_.buffers[op.projected];
  const Rows& output = storage_.buffers[op.output];
  attend(commands, layers_.at(&op), step,
         {.projected = projected.address(),
          .target = output.address(),
          .projected_stride = projected.stride,
          .target_stride = output.stride});
}

void Attention::run(Commands& commands, const LatentAttentionOp& op, const UploadedStep& step) const {
  const Layer& layer = layers_.at(&op);
  const Rows& queries = storage_.buffers[op.queries];
  const Rows latents = storage_.buffers[op.latents].from(0, op.first_latent);
  const Rows absorbed{latents_, op.math.heads * op.math.rank};
  matmul_.project(commands, {&layer.key_ups, 1}, {.input = queries, .output = absorbed, .rows = step.rows});
  attend(commands, layer, step,
         {.projected = queries.address(),
          .latents = latents.address(),
          .target = absorbed.address(),
          .projected_stride = queries.stride,
          .latents_stride = latents.stride,
          .target_stride = absorbed.stride});
  matmul_.project(commands, {&layer.value_ups, 1},
                  {.input = absorbed, .output = storage_.buffers[op.output], .rows = step.rows});
}

void Attention::attend(Commands& commands, const Layer& layer, const UploadedStep& step, AttentionArgs args) const {
  args.step = step.view;
  args.layer = layer.address;
  args.queries = queries_.address;
  args.query_scales = device_.precision == Precision::fast ? query_scales_.address : 0;
  args.splits = 1;
  const AttentionLayer& view = layer.view;
  const bool decodes = device_.precision == Precision::fast && step.rows == step.sequences &&
                       step.rows * work_for_a_row(view, step) <= kMaxSubmittedWork;
  if (decodes && view.latent_rank == 0 && view.q_heads != 0 && view.q_heads <= kMaxHeads * view.kv_heads) {
    return attend_rows(commands, layer, step, args, true);
  }
  const int heads = std::min(4, gpu_.traits().max_threads / gpu_.traits().subgroup);
  commands.dispatch({&shaders::rope_and_cache, heads * gpu_.traits().subgroup, {layer.cache}},
                    {ceil_div(view.q_heads + view.written_heads, heads), step.rows}, args);
  if (view.q_heads == 0) return;
  attend_prompts(commands, layer, step, args);
  attend_rows(commands, layer, step, args, false);
}

void Attention::attend_rows(Commands& commands, const Layer& layer, const UploadedStep& step, AttentionArgs args,
                            bool prepares) const {
  if (step.lone_rows == 0) return;
  const AttentionLayer& view = layer.view;
  const int group = view.q_heads / view.kv_heads;
  const auto heads = static_cast<int>(ceil_div(group, ceil_div(group, kMaxHeads)));
  const int64_t head_blocks = view.kv_heads * ceil_div(group, heads);
  // Splits round differently from the whole, and the plain path must not depend on the batch.
  if (device_.precision == Precision::fast) {
    const int64_t length = most_visible(view, step);
    const int64_t wanted = std::max(4 * int64_t{gpu_.traits().units} / (head_blocks * step.lone_rows),
                                    step.has_prompts ? 1 : length / kMaxSplitLength);
    const int64_t room = partial_bytes_ / (kWordBytes * step.lone_rows * view.q_heads * (view.value_dim + 8));
    args.splits =
        static_cast<int>(std::max<int64_t>(std::min<int64_t>({wanted, room, length / kKeyBlock, kMaxKeySplits}), 1));
  }
  args.partials = matmul_.partial_sums().address;
  // Small workgroups fill a GPU more evenly, but take longer.
  const bool crowded = gpu_.traits().software() || head_blocks * step.lone_rows * 2 >= gpu_.traits().units;
  const Kernel kernel{&shaders::attend_row,
                      gpu_.threads(crowded && view.value_dim <= 128 ? 128 : 256),
                      {layer.cache, heads, view.stride / 4, static_cast<int>(ceil_div(view.value_dim, 4)),
                       prepares ? 1 : 0, args.splits > 1 ? 1 : 0}};
  args.arrivals = arrivals_;
  in_bounded_runs(commands, step.lone_rows, work_for_a_row(view, step), [&](int first, int count) {
    args.items = prepares ? 0 : step.lone_row_list + first * kWordBytes;
    commands.dispatch(kernel, {head_blocks, args.splits, count}, args);
  });
}

void Attention::attend_prompts(Commands& commands, const Layer& layer, const UploadedStep& step,
                               AttentionArgs args) const {
  if (step.tiles == 0) return;
  const AttentionLayer& view = layer.view;
  const DeviceTraits& traits = gpu_.traits();
  // A subgroup's sums must fit its registers, so workgroups share wide values, each working the scores out again.
  const int most_dims = traits.subgroup >= 32 ? 256 : 128;
  const int64_t parts = ceil_div(view.value_dim, most_dims);
  // Software takes long to compile a whole block.
  const int keys = traits.software() ? std::max(traits.subgroup, 16) : kKeyBlock;
  const Kernel kernel{&shaders::attend_prompt,
                      kPromptTile / traits.matrices->m * traits.subgroup,
                      {layer.cache, view.stride, head_stride(static_cast<int>(ceil_div(view.value_dim, parts))), keys}};
  in_bounded_runs(commands, step.tiles, kPromptTile * work_for_a_row(view, step) / kMatrixSpeed,
                  [&](int first, int count) {
                    args.items = step.tile_list + first * sizeof(PromptTile);
                    commands.dispatch(kernel, {view.q_heads / view.kv_heads, view.kv_heads * parts, count}, args,
                                      first == 0 ? Order::after : Order::beside);
                  });
}

}  // namespace nibble::vulkan
