#include "backend/cuda/host_pages.h"

#include <algorithm>
#include <vector>

#include "backend/cuda/kernels/pages.h"

namespace nibble::cuda {
namespace {

constexpr const char* kDoing = "moving pages to or from host memory";
constexpr int64_t kStagingBytes = int64_t{16} << 20;

}  // namespace

HostPages::HostPages(Gpu& gpu, const PoolShape& shape, std::byte* pool, int pages)
    : gpu_(gpu),
      shape_(shape),
      pool_(pool),
      staged_pages_(static_cast<int>(std::clamp<int64_t>(kStagingBytes / page_bytes_, 1, kMaxStagedPages))),
      host_(allocate_pinned(pages * page_bytes_)) {}

// Its kernels start only when the copies before them have ended, without PDL.
HostPages::Lane HostPages::open_lane(cudaStream_t stream, bool saves) {
  GpuLimits limits = gpu_.limits();
  limits.hopper = false;
  return {Launcher(stream, limits), gpu_.allocate(staged_pages_ * page_bytes_), saves};
}

void HostPages::save(const Step& step) {
  await_saves();
  if (step.saves.empty()) return;
  check(cudaEventRecord(written_.get(), gpu_.stream()), kDoing);
  check(cudaStreamWaitEvent(side_stream_.get(), written_.get()), kDoing);
  move(saving_, step.saves);
  check(cudaEventRecord(saved_.get(), side_stream_.get()), kDoing);
  saves_run_ = true;
  if (step.awaits_saves) await_saves();
}

void HostPages::load(const Step& step) { move(loading_, step.loads); }

void HostPages::await_saves() {
  if (std::exchange(saves_run_, false)) check(cudaStreamWaitEvent(gpu_.stream(), saved_.get()), kDoing);
}

void HostPages::move(Lane& lane, std::span<const PageMove> moves) const {
  std::vector<PageMove> sorted(moves.begin(), moves.end());
  std::ranges::sort(sorted, {}, &PageMove::host_page);
  for (std::span<const PageMove> left = sorted; !left.empty();) {
    const auto part = left.first(std::min<size_t>(left.size(), staged_pages_));
    left = left.subspan(part.size());
    StagedPages staged{pool_, lane.staging, shape_.slot_bytes, shape_.plane_bytes(), lane.saves};
    std::ranges::transform(part, staged.pages.begin(), &PageMove::page);
    if (!lane.saves) copy(lane, part);
    stage_pages(lane.launcher, staged, static_cast<int>(part.size()), shape_.planes);
    if (lane.saves) copy(lane, part);
  }
}

// Pages that are neighbours on the host go together.
void HostPages::copy(const Lane& lane, std::span<const PageMove> moves) const {
  for (int64_t first = 0, end = 1; first < std::ssize(moves); first = end++) {
    while (end < std::ssize(moves) && moves[end].host_page == moves[end - 1].host_page + 1) ++end;
    std::byte* host = host_.get() + moves[first].host_page * page_bytes_;
    std::byte* staged = lane.staging + first * page_bytes_;
    check(cudaMemcpyAsync(lane.saves ? host : staged, lane.saves ? staged : host, (end - first) * page_bytes_,
                          cudaMemcpyDefault, lane.saves ? side_stream_.get() : gpu_.stream()),
          kDoing);
  }
}

}  // namespace nibble::cuda
