#include "plan/adapters/packing.h"

#include <cstring>

#include "plan/adapters/adapter.h"

namespace nibble {
namespace {

// Some inputs or outputs of a factor, on their way to rows of a slot.
struct FactorCopy {
  const LoraFactor& from;
  Range part;
  int rank = 0;
  float scale = 1;
  std::byte* to = nullptr;
  int64_t stride = 0;
};

// In blocks, as B is transposed on the way.
template <class Stored, class Read, class Write>
void convert(const FactorCopy& copy, const Read& read, const Write& write) {
  constexpr int64_t kBlock = 64;
  const LoraFactor& from = copy.from;
  for (int64_t block = 0; block < copy.part.count; block += kBlock) {
    for (int64_t k = 0; k < copy.rank; ++k) {
      for (int64_t col = block; col < std::min(block + kBlock, copy.part.count); ++col) {
        const int64_t index = from.first + k * from.rank_step + (copy.part.first + col) * from.step;
        const auto value =
            write(read(load_unaligned<Stored>(&from.tensor->bytes[index * sizeof(Stored)])) * copy.scale);
        std::memcpy(copy.to + (k * copy.stride + col) * sizeof(value), &value, sizeof(value));
      }
    }
  }
}

template <class Write>
void convert(const FactorCopy& copy, const Write& write) {
  const auto narrow = [](auto value) { return static_cast<float>(value); };
  switch (copy.from.tensor->dtype) {
    case DType::bf16: return convert<uint16_t>(copy, [](uint16_t bits) { return bf16_to_float(bits); }, write);
    case DType::f16: return convert<uint16_t>(copy, [](uint16_t bits) { return f16_to_float(bits); }, write);
    case DType::f32: return convert<float>(copy, narrow, write);
    default: return convert<double>(copy, narrow, write);
  }
}

}  // namespace

std::vector<std::byte> pack_adapter(const Adapter& adapter, std::span<const ProgramMatrix> matrices,
                                    const AdapterLayout& layout, ThreadPool& pool) {
  std::vector<std::byte> slot(layout.slot_bytes);
  const auto at = [&](int64_t offset) { return &slot[offset * layout.element_bytes()]; };
  pool.for_each(std::ssize(matrices), [&](int64_t ref, int /*thread*/) {
    const ProgramMatrix& matrix = matrices[ref];
    const LoraFactors& room = layout.factors[ref];
    const LoraPair* pair = room.rank == 0 ? nullptr : adapter.pair(matrix.source, matrix.expert);
    if (pair == nullptr) return;
    for (const FactorCopy& copy :
         {FactorCopy{pair->a, matrix.cols, pair->rank, 1, at(room.a_offset), room.a_stride()},
          FactorCopy{pair->b, matrix.rows, pair->rank, pair->scale, at(room.b_offset()), room.b_stride()}}) {
      if (layout.codes == CodeKind::bf16) {
        convert(copy, [](float value) { return float_to_bf16(value); });
      } else {
        convert(copy, [](float value) { return value; });
      }
    }
  });
  return slot;
}

}  // namespace nibble
