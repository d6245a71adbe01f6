#include "backend/cpu/ops/kv_cache.h"

namespace nibble::cpu {
namespace {

CacheType cache_type(const KvCache& cache, Precision precision) {
  if (cache.fp8) return CacheType::fp8;
  return precision == Precision::fast ? CacheType::bf16 : CacheType::f32;
}

}  // namespace

CpuCache::CpuCache(const Context& context, CacheRef cache)
    : kernels(context.kernels),
      spec(context.storage->program.caches[cache]),
      type(cache_type(spec, context.precision)),
      padded_dim(static_cast<int>(round_up(spec.head_dim, kHeadDimMultiple))),
      head_bytes(page_bytes(spec, context.precision) / spec.kv_heads),
      page_stride(context.storage->pool_shape.slot_bytes),
      data(context.storage->pool + context.storage->pool_shape.offset_of(spec)) {}

HeadPages CpuCache::head(const Step& step, const StepSequence& sequence, int kv_head) const {
  const PageTable& table = step.tables[sequence.first_table + spec.group + kv_head / spec.part_heads()];
  return {.data = data + kv_head % spec.part_heads() * head_bytes,
          .page_bytes = page_stride,
          .pages = &step.pages[table.start],
          .first_page = table.first_page,
          .type = type,
          .dim = spec.head_dim,
          .padded_dim = padded_dim,
          .latent_dim = static_cast<int>(round_up(spec.latent_rank, kHeadDimMultiple))};
}

int64_t CpuCache::page_bytes(const KvCache& cache, Precision precision) {
  constexpr std::array kElementBytes = {4, 2, 1};
  return round_up(cache.head_dim, kHeadDimMultiple) * kPageTokens * cache.rows_for_a_token() *
         kElementBytes[static_cast<size_t>(cache_type(cache, precision))];
}

void CpuCache::write(const HeadPages& head, int position, const float* key, const float* value) const {
  const int slot = position % kPageTokens;
  std::byte* page = head.data + head.pages[position / kPageTokens - head.first_page] * head.page_bytes;
  const auto put = [&]<class T>(T, const auto& encode) {
    auto* elements = reinterpret_cast<T*>(page);
    std::array<T, HeadValues().size()> encoded;
    encode(key, spec.key_scale, encoded.data());
    for (int dim = 0; dim < padded_dim; ++dim) elements[dim * kPageTokens + slot] = encoded[dim];
    if (value != nullptr) encode(value, spec.value_scale, elements + int64_t{kPageTokens + slot} * padded_dim);
  };
  if (type == CacheType::f32) {
    put(float{}, [&](const float* from, float /*scale*/, float* to) { std::copy_n(from, padded_dim, to); });
  } else if (type == CacheType::bf16) {
    put(uint16_t{}, [&](const float* from, float /*scale*/, uint16_t* to) {
      kernels.narrow_to_bf16(from, reinterpret_cast<std::byte*>(to), padded_dim);
    });
  } else {
    put(uint8_t{}, [&](const float* from, float scale, uint8_t* to) {
      for (int dim = 0; dim < padded_dim; ++dim) to[dim] = float_to_e4m3(from[dim] / scale);
    });
  }
}

}  // namespace nibble::cpu
