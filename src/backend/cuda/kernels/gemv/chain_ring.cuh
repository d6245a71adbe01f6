#pragma once

#include "backend/cuda/kernels/gemv/chain.h"
#include "backend/cuda/kernels/gemv/gemv_block.cuh"
#include "backend/cuda/kernels/gemv/pace.cuh"
#include "backend/cuda/kernels/lora/chained.cuh"

// A chain's weights on their way through shared memory. The block's last warps load, and never wait for an input.
// They fill one ring with a piece of each other warp's run in turn, through all the links. A slot always has the same
// loader and the same reader.
namespace nibble::cuda {

struct ChainState {
  BlockWork works[kMaxChainLinks];
  ChainedLoraWork loras[kMaxChainLinks];
  RowSquares squares;
  PlannedResult results[kMaxChainTiles * kTileRows];
  uint64_t full[kMaxChainSlots];
  uint64_t empty[kMaxChainSlots];
  volatile int staged_links;
};
static_assert(sizeof(ChainState) <= kChainInputAt && kChainWarps == kChainedLoraWarps);

__device__ __forceinline__ ChainState& chain_state() { return as<ChainState>(dynamic_shared()); }

struct ChainPlace {
  int slot = 0;
  int parity = 0;

  // By less than the whole ring, either way.
  __device__ __forceinline__ ChainPlace moved(int pieces, int slots) const {
    const int to = slot + pieces;
    if (pieces > 0) return to < slots ? ChainPlace{to, parity} : ChainPlace{to - slots, parity ^ 1};
    return to >= 0 ? ChainPlace{to, parity} : ChainPlace{to + slots, parity ^ 1};
  }
  __device__ __forceinline__ uint32_t full() const { return shared_address(chain_state().full) + 8 * slot; }
  __device__ __forceinline__ uint32_t empty() const { return shared_address(chain_state().empty) + 8 * slot; }
};

// Lane w has warp w's run.
template <class F>
class ChainLoader {
 public:
  __device__ __forceinline__ explicit ChainLoader(const ChainArgs& args) : args_(args) {}

  __device__ __forceinline__ void load_link(int link) {
    const BlockWork& work = chain_state().works[link];
    if (work.tiles == 0) return;
    const Run run(work, lane_index());
    const std::byte* first = run.first_address(work);
    const int warp_units = work.warp_units;
    int spare = 0;  // the unit that is next to be prefetched
#pragma unroll 1
    for (int done = 0; done < warp_units; done += kPieceUnits) {
#pragma unroll 1
      for (int warp = loader_; warp < kChainWarps; warp += kChainLoaders) {
        // While the ring is full, the L2 cache takes a third of what is to come.
        spare = max(spare, done + 2 * kPieceUnits);
        while (spare < warp_units && !__all_sync(kAllLanes, phase_is_over(put_.empty(), put_.parity ^ 1))) {
          const int bytes = kPieceUnits / 2 * args_.unit_bytes;
          if (!pace_.allows(kChainWarps * bytes)) continue;
          if (is_own() && spare < run.units) prefetch_bulk(first + spare * args_.unit_bytes, bytes);
          spare += 3 * kPieceUnits / 2;
        }
        if (lane_index() == warp) load_piece(link, first + done * args_.unit_bytes, run.units - done);
        __syncwarp();
        put_ = put_.moved(kChainLoaders, args_.slots);
      }
    }
  }

  // Memory would stand idle from here to the end of attention.
  __device__ __forceinline__ void look_ahead() {
    constexpr int kBytes = 2048;
    const Lookahead& next = args_.lookahead;
    const std::byte* run = next.run(static_cast<int>(blockIdx.x) * kChainWarps + lane_index());
    const int pieces = next.share_bytes / kBytes;
    // The first pieces of a run will be in the ring in good time.
    const int leap = (next.run_bytes - 3 * kBytes) / max(pieces, 1) / kLineBytes * kLineBytes;
#pragma unroll 1
    for (int piece = 0; piece < pieces && leap >= kBytes;) {
      if (!pace_.allows(kChainWarps * kBytes)) continue;
      if (is_own()) prefetch_bulk(run + next.run_bytes - kBytes - piece * leap, kBytes);
      ++piece;
    }
  }

 private:
  static constexpr int kPieceUnits = chain_piece_units(F::kCodes);

  __device__ __forceinline__ bool is_own() const {
    return lane_index() < kChainWarps && lane_index() % kChainLoaders == loader_;
  }

  // Few pieces are ever on their way, and only one of a link whose input is still to come. More would lengthen the
  // queues in memory, where they hold up that input.
  __device__ __forceinline__ void load_piece(int link, const std::byte* from, int units_left) const {
    const int bytes = max(min(units_left, kPieceUnits), 0) * args_.unit_bytes;
    await_phase(put_.empty(), put_.parity ^ 1);
    const ChainPlace earlier =
        put_.moved(chain_state().staged_links > link ? -3 * kChainLoaders : -kChainLoaders, args_.slots);
    await_phase(earlier.full(), earlier.parity);
    arrive_expecting(put_.full(), bytes);
    const int at = args_.layout.rings_at + put_.slot * kPieceUnits * args_.unit_bytes;
    if (bytes != 0) copy_bulk(shared_address(dynamic_shared()) + at, from, bytes, put_.full(), cache_policy(true));
  }

  const ChainArgs& args_;
  int loader_ = uniform_warp_index() - kChainWarps;
  ChainPlace put_{loader_};
  Pace pace_;
};

// A warp's pieces of the ring.
template <class F>
class ChainReader {
 public:
  // Their sums do not wait for each other.
  static constexpr int kUnitsAtOnce = kChainUnitsAtOnce;

  __device__ __forceinline__ explicit ChainReader(const ChainArgs& args) : args_(args) {}

  __device__ __forceinline__ int unit_bytes() const { return args_.unit_bytes; }

  __device__ __forceinline__ const std::byte* await_units() const {
    const unsigned in_piece = done_ % kPieceUnits;
    if (in_piece == 0) await_phase(take_.full(), take_.parity);
    return dynamic_shared() + args_.layout.rings_at + (take_.slot * kPieceUnits + in_piece) * args_.unit_bytes;
  }

  template <int>
  __device__ __forceinline__ void release_units() {
    done_ += kUnitsAtOnce;
    if (done_ % kPieceUnits == 0) release_piece();
  }

  // Every warp has as many pieces as the one with the longest run.
  __device__ __forceinline__ void end_link(unsigned warp_units) {
#pragma unroll 1
    for (done_ -= done_ % kPieceUnits; done_ < warp_units; done_ += kPieceUnits) {
      await_phase(take_.full(), take_.parity);
      release_piece();
    }
    done_ = 0;
  }

 private:
  static constexpr int kPieceUnits = chain_piece_units(F::kCodes);

  __device__ __forceinline__ void release_piece() {
    __syncwarp();
    arrive_if(lane_index() == 0, take_.empty());
    take_ = take_.moved(kChainWarps, args_.slots);
  }

  const ChainArgs& args_;
  ChainPlace take_{uniform_warp_index()};
  unsigned done_ = 0;  // units of this link
};

}  // namespace nibble::cuda
