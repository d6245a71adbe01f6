#include "engine/ranks/loaded_model.h"

#include <algorithm>

#include "base/os/topology.h"
#include "parallel/thread_communicator.h"

namespace nibble {
namespace {

RankInfo mpi_rank_info(Communicator& comm, const Placement& placement, const MpiLaunch& launch) {
  // mpirun may have bound this process to some cores, or left all of them to all the ranks.
  const int fair_share = std::max(1, static_cast<int>(std::thread::hardware_concurrency()) / launch.local_size);
  return {&comm, launch.local_rank, launch.local_size,
          placement.threads != 0 ? placement.threads : std::min(usable_cores(), fair_share)};
}

[[noreturn]] void abandon(Communicator& comm, ExitDeadline& deadline, const std::exception& error) {
  const std::string cause = fmt::format("rank {}: {}", comm.rank(), error.what());
  deadline.start(cause);
  comm.abandon(error.what());
  throw Error(cause);
}

void follow(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options, const RankInfo& info,
            ExitDeadline& deadline) {
  std::optional<Rank> rank;  // outlives the handler, as closing a device can wait for the other ranks
  try {
    rank.emplace(plan, placement, options, info).follow();
  } catch (const std::exception& error) {
    abandon(*info.comm, deadline, error);
  }
}

}  // namespace

LoadedModel::LoadedModel(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options) {
  const int ranks = plan.options.ranks;
  RankInfo info{.local_ranks = ranks,
                .threads = std::max(1, (placement.threads != 0 ? placement.threads : usable_cores()) / ranks)};
  try {
    if (const std::optional<MpiLaunch> launch = find_mpi_launch()) {
      info = mpi_rank_info(*comms_.emplace_back(open_mpi_communicator()), placement, *launch);
    } else if (ranks > 1) {
      comms_ = make_thread_communicators(ranks);
      info.comm = comms_.front().get();
      start_followers(plan, placement, options, info);
      if (placement.device == DeviceKind::cpu) stay_on_numa_node(0);
    }
    leader_ = std::make_unique<Rank>(plan, placement, options, info);
  } catch (const std::exception&) {
    give_up();
  }
}

void LoadedModel::start_followers(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options,
                                  const RankInfo& info) {
  for (int rank = 1; rank < plan.options.ranks; ++rank) {
    followers_.emplace_back(
        [this, &plan, placement, options, info = RankInfo{comms_[rank].get(), rank, info.local_ranks, info.threads}] {
          if (placement.device == DeviceKind::cpu) stay_on_numa_node(info.local_rank);
          try {
            follow(plan, placement, options, info, deadline_);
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
    comms_.front()->abandon(error.what());
  }
}

void LoadedModel::give_up() {
  failed_ = true;
  try {
    throw;
  } catch (const RankFailure&) {
    throw;
  } catch (const std::exception& error) {
    if (comms_.empty()) throw;
    abandon(*comms_.front(), deadline_, error);
  }
}

template <class Call>
auto LoadedModel::or_give_up(const Call& call) {
  try {
    return call();
  } catch (const std::exception&) {
    give_up();
  }
}

void LoadedModel::forward(const Step& step) {
  or_give_up([&] { leader_->forward(step); });
}

void LoadedModel::sample(const Sampling& sampling) {
  or_give_up([&] { leader_->sample(sampling); });
}

void LoadedModel::load_adapter(int slot, const Adapter& adapter) {
  or_give_up([&] { leader_->load_adapter(slot, adapter); });
}

StepOutput LoadedModel::output() {
  return or_give_up([&] { return leader_->output(); });
}

void follow_mpi_leader(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options,
                       const MpiLaunch& launch) {
  ExitDeadline deadline;
  const std::unique_ptr<Communicator> comm = open_mpi_communicator();
  follow(plan, placement, options, mpi_rank_info(*comm, placement, launch), deadline);
}

}  // namespace nibble
