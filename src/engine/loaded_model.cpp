#include "engine/loaded_model.h"

#include <algorithm>

#include "base/system.h"
#include "parallel/thread_group.h"

namespace nibble {
namespace {

RankSeat mpi_seat(Group& group, const Placement& placement, const MpiLaunch& launch) {
  // mpirun may have bound this process to some cores, or left all of them to all the ranks.
  const int fair_share = std::max(1, static_cast<int>(std::thread::hardware_concurrency()) / launch.local_size);
  return {&group, launch.local_rank, launch.local_size,
          placement.threads != 0 ? placement.threads : std::min(usable_cores(), fair_share)};
}

[[noreturn]] void abandon(Group& group, ExitDeadline& deadline, const std::exception& error) {
  const std::string cause = fmt::format("rank {}: {}", group.rank(), error.what());
  deadline.start(cause);
  group.abandon(error.what());
  throw Error(cause);
}

void follow(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options, const RankSeat& seat,
            ExitDeadline& deadline) {
  std::optional<Rank> rank;  // outlives the handler, as closing a device can wait for the other ranks
  try {
    rank.emplace(plan, placement, options, seat).follow();
  } catch (const std::exception& error) {
    abandon(*seat.group, deadline, error);
  }
}

}  // namespace

LoadedModel::LoadedModel(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options) {
  const int ranks = plan.options.ranks;
  RankSeat seat{.local_ranks = ranks,
                .threads = std::max(1, (placement.threads != 0 ? placement.threads : usable_cores()) / ranks)};
  try {
    if (const std::optional<MpiLaunch> launch = find_mpi_launch()) {
      seat = mpi_seat(*groups_.emplace_back(open_mpi_group()), placement, *launch);
    } else if (ranks > 1) {
      groups_ = make_thread_group(ranks);
      seat.group = groups_.front().get();
      start_followers(plan, placement, options, seat);
      if (placement.device == DeviceKind::cpu) stay_on_numa_node(0);
    }
    leader_ = std::make_unique<Rank>(plan, placement, options, seat);
  } catch (const std::exception&) {
    give_up();
  }
}

void LoadedModel::start_followers(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options,
                                  const RankSeat& seat) {
  for (int rank = 1; rank < plan.options.ranks; ++rank) {
    followers_.emplace_back(
        [this, &plan, placement, options, seat = RankSeat{groups_[rank].get(), rank, seat.local_ranks, seat.threads}] {
          if (placement.device == DeviceKind::cpu) stay_on_numa_node(seat.local_rank);
          try {
            follow(plan, placement, options, seat, deadline_);
          } catch (const Error&) {
            return;  // the group carries the cause to rank 0
          }
        });
  }
}

LoadedModel::~LoadedModel() {
  try {
    if (!failed_) leader_->dismiss();
  } catch (const Error& error) {
    groups_.front()->abandon(error.what());
  }
}

void LoadedModel::give_up() {
  failed_ = true;
  try {
    throw;
  } catch (const RankFailure&) {
    throw;
  } catch (const std::exception& error) {
    if (groups_.empty()) throw;
    abandon(*groups_.front(), deadline_, error);
  }
}

void LoadedModel::start(const Step& step, bool with_logits) {
  try {
    leader_->start(step, with_logits);
  } catch (const std::exception&) {
    give_up();
  }
}

StepOutput LoadedModel::finish() {
  try {
    return leader_->finish();
  } catch (const std::exception&) {
    give_up();
  }
}

void follow_mpi_leader(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options,
                       const MpiLaunch& launch) {
  ExitDeadline deadline;
  const std::unique_ptr<Group> group = open_mpi_group();
  follow(plan, placement, options, mpi_seat(*group, placement, launch), deadline);
}

}  // namespace nibble
