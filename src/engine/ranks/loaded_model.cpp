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

// The stages take the GPUs in order. One that a GPU leaves to the CPU has all the cores.
RankInfo thread_rank_info(Communicator* comm, const RankGrid& grid, const Placement& placement) {
  const int rank = comm == nullptr ? 0 : comm->rank();
  const int stage = grid.stage_of(rank) - placement.host_stages();
  const int ranks = grid.stage_ranks * (stage < 0 ? 1 : grid.stages - placement.host_stages());
  return {comm, std::max(stage, 0) * grid.stage_ranks + rank % grid.stage_ranks, ranks,
          std::max(1, placement.all_threads() / ranks)};
}

void stay_near_memory(const Placement& placement, const RankInfo& info) {
  if (placement.device != DeviceKind::cpu || info.local_ranks * placement.replicas == 1) return;
  stay_on_numa_node(placement.replica * info.local_ranks + info.local_rank);
}

[[noreturn]] void abandon(Communicator& comm, const RankGrid& grid, ExitDeadline& deadline,
                          const std::exception& error) {
  const bool named = dynamic_cast<const RankFailure*>(&error) != nullptr;
  const std::string cause = named ? error.what() : fmt::format("{}: {}", grid.name_of(comm.rank()), error.what());
  deadline.start(cause);
  comm.abandon(cause);
  throw Error(cause);
}

void follow(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options, const RankInfo& info,
            ExitDeadline& deadline) {
  std::optional<Rank> rank;  // outlives the handler, as closing a device can wait for the other ranks
  try {
    rank.emplace(plan, placement, options, info).follow();
  } catch (const std::exception& error) {
    abandon(*info.comm, grid_of(plan, placement), deadline, error);
  }
}

}  // namespace

LoadedModel::LoadedModel(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options)
    : grid_(grid_of(plan, placement)), among_replicas_(placement.replicas > 1) {
  try {
    RankInfo info;
    if (const std::optional<MpiLaunch> launch = find_mpi_launch()) {
      info = mpi_rank_info(*comms_.emplace_back(open_mpi_communicator()), placement, *launch);
    } else {
      if (grid_.size() > 1) comms_ = make_thread_communicators(grid_.size());
      info = thread_rank_info(comms_.empty() ? nullptr : comms_.front().get(), grid_, placement);
      start_followers(plan, placement, options);
      stay_near_memory(placement, info);
    }
    leader_ = std::make_unique<Rank>(plan, placement, options, info);
  } catch (const std::exception&) {
    give_up();
  }
}

void LoadedModel::start_followers(const LoadPlan& plan, const Placement& placement, const MemoryOptions& options) {
  for (int rank = 1; rank < grid_.size(); ++rank) {
    followers_.emplace_back(
        [this, &plan, placement, options, rank, info = thread_rank_info(comms_[rank].get(), grid_, placement)] {
          stay_near_memory(placement.of_stage(grid_.stage_of(rank)), info);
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
  // This rank is not stuck, so the other replicas can go on.
  if (among_replicas_ && leader_) deadline_.lift();
  try {
    throw;
  } catch (const std::exception& error) {
    if (comms_.empty()) throw;
    abandon(*comms_.front(), grid_, deadline_, error);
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

void LoadedModel::start(const Step& step) {
  or_give_up([&] { leader_->start(step); });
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
