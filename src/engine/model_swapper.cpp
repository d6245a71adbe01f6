#include "engine/model_swapper.h"

#include <algorithm>
#include <chrono>
#include <set>
#include <tuple>

#include "base/log/log.h"
#include "engine/engine.h"

namespace nibble {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kTurnToLoadRatio = 4;

}  // namespace

// One model's requests, and its engine while it has one. The swapper calls it with the mutex held, and it lets go of
// that for whatever is slow or calls a listener.
class ModelSwapper::Slot final : public Generator {
 public:
  Slot(ModelSwapper& swapper, SwappedModel model) : swapper_(swapper), model_(std::move(model)) {}

  int max_context() const override { return model_.context; }
  int vocab_size() const override { return model_.vocab; }
  bool schedules_by_priority() const override { return model_.schedules_by_priority; }

  bool healthy() const override {
    const Lock lock(swapper_.mutex_);
    return !failed();
  }

  std::optional<EngineFailure> failure() const override {
    const Lock lock(swapper_.mutex_);
    return engine_ ? engine_->failure() : std::nullopt;
  }

  EngineStats stats() const override {
    const Lock lock(swapper_.mutex_);
    EngineStats stats = engine_ ? engine_->stats() : EngineStats{.loaded = false, .loads = 0};
    stats.add_totals(earlier_);
    for (const auto& [id, entry] : waiting_) stats.waiting += static_cast<int>(entry.live.size());
    return stats;
  }

  RequestId submit(Request request, Listener listener) override {
    std::vector<Submission> one;
    one.push_back({std::move(request), std::move(listener)});
    return submit_all(std::move(one)).front();
  }

  // They all start in the same turn.
  std::vector<RequestId> submit_all(std::vector<Submission> all) override {
    for (const Submission& one : all) check_request(one.request, *this);
    const Lock lock(swapper_.mutex_);
    Entries entries;
    std::vector<RequestId> ids;
    for (Submission& one : all) {
      Entry& entry = entries[ids.emplace_back(swapper_.next_id_++)];
      for (int choice = 0; choice < one.request.choices; ++choice) entry.live.insert(choice);
      entry.request = std::move(one.request);
      entry.listener = std::move(one.listener);
    }
    if (accepts() && waiting_.empty()) {
      start(entries);
    } else {
      waiting_.merge(entries);
      swapper_.changed_.notify_one();
    }
    return ids;
  }

  void cancel(RequestId id) override {
    const Lock lock(swapper_.mutex_);
    if (running_.contains(id)) engine_->cancel(running_.at(id).engine_id);
    forget(id);
  }

  void cancel_choice(RequestId id, int choice) override {
    const Lock lock(swapper_.mutex_);
    if (running_.contains(id)) engine_->cancel_choice(running_.at(id).engine_id, choice);
    end_choice(id, choice);
  }

  const SwappedModel& model() const { return model_; }
  bool loaded() const { return engine_ != nullptr; }
  bool accepts() const { return engine_ && !draining_; }
  bool failed() const { return engine_ && !engine_->healthy(); }
  bool idle() const { return running_.empty(); }
  // Requests are numbered in their order of arrival, across all the models.
  std::optional<RequestId> first_waiting() const {
    return waiting_.empty() ? std::nullopt : std::optional(waiting_.begin()->first);
  }
  // The lowest leaves first. One that has begun to drain is not changed for another that is busy.
  auto worth() const { return std::tuple(!idle(), !draining_, last_used_); }
  Clock::time_point turn_end() const { return turn_end_; }
  void drain(bool draining) { draining_ = draining; }

  void load(Lock& lock) {
    const Clock::time_point begun = Clock::now();
    std::shared_ptr<Generator> engine;
    unlocked(lock, [&] { engine = model_.load(); });
    engine_ = std::move(engine);
    last_used_ = Clock::now();
    turn_end_ = last_used_ + kTurnToLoadRatio * (last_used_ - begun);
  }

  void unload(Lock& lock) {
    earlier_.add_totals(engine_->stats());
    std::shared_ptr<Generator> engine = std::move(engine_);
    draining_ = false;
    unlocked(lock, [&] { engine.reset(); });
  }

  // Starts those that wait, after loading the model if need be. If that fails, they end with the cause.
  void admit(Lock& lock) {
    try {
      if (!engine_) load(lock);
      start(waiting_);
    } catch (const std::exception& error) {
      const std::string cause = fmt::format("cannot start {}: {}", printable(model_.name), error.what());
      log_error("{}", cause);
      refuse_waiting(lock, cause);
    }
  }

  void refuse_waiting(Lock& lock, const std::string& cause) {
    const Entries refused = std::exchange(waiting_, {});
    unlocked(lock, [&] {
      for (const auto& [id, entry] : refused) {
        for (const int choice : entry.live) entry.listener({.choice = choice, .finish = Finish::error, .error = cause});
      }
    });
  }

 private:
  struct Entry {
    Request request;  // until it starts
    Listener listener;
    std::set<int> live;  // choices
    RequestId engine_id = 0;
  };
  using Entries = std::map<RequestId, Entry>;

  static void unlocked(Lock& lock, const auto& work) {
    const auto relock = [](Lock* released) { released->lock(); };
    lock.unlock();
    const std::unique_ptr<Lock, decltype(relock)> guard(&lock, relock);
    work();
  }

  // Moves them to those that run.
  void start(Entries& entries) {
    std::vector<Submission> all;
    std::vector<int> choices;
    for (auto& [id, entry] : entries) {
      choices.push_back(entry.request.choices);
      all.push_back({std::move(entry.request), [this, id = id, listener = entry.listener](Progress progress) {
                       if (progress.finish) {
                         const Lock lock(swapper_.mutex_);
                         end_choice(id, progress.choice);
                       }
                       listener(std::move(progress));
                     }});
    }
    const std::vector<RequestId> ids = engine_->submit_all(std::move(all));
    for (size_t index = 0; auto& [id, entry] : entries) {
      entry.engine_id = ids[index];
      for (int choice = 0; choice < choices[index]; ++choice) {
        if (!entry.live.contains(choice)) engine_->cancel_choice(entry.engine_id, choice);
      }
      ++index;
    }
    running_.merge(entries);
  }

  void end_choice(RequestId id, int choice) {
    Entries& entries = running_.contains(id) ? running_ : waiting_;
    const auto found = entries.find(id);
    if (found != entries.end() && found->second.live.erase(choice) != 0 && found->second.live.empty()) forget(id);
  }

  void forget(RequestId id) {
    if (running_.erase(id) != 0) last_used_ = Clock::now();
    if (waiting_.erase(id) != 0 || idle()) swapper_.changed_.notify_one();
  }

  ModelSwapper& swapper_;
  SwappedModel model_;
  Entries waiting_;
  Entries running_;
  bool draining_ = false;
  EngineStats earlier_{.loads = 0};
  Clock::time_point last_used_;
  Clock::time_point turn_end_;
  std::shared_ptr<Generator> engine_;  // last, as it calls listeners until it is gone
};

ModelSwapper::ModelSwapper(std::vector<SwappedModel> models, BytesByDevice capacity) : capacity_(std::move(capacity)) {
  Lock lock(mutex_);
  for (SwappedModel& model : models) {
    Slot& slot = *slots_.emplace_back(std::make_unique<Slot>(*this, std::move(model)));
    if (who_must_leave(slot).empty()) {
      slot.load(lock);
    } else {
      log_info("{} does not fit beside those before it, and will be loaded when it is asked for",
               printable(slot.model().name));
    }
  }
  thread_ = std::thread([this] { work(); });
}

ModelSwapper::~ModelSwapper() {
  Lock lock(mutex_);
  stopping_ = true;
  changed_.notify_one();
  lock.unlock();
  thread_.join();
  lock.lock();
  for (const std::unique_ptr<Slot>& slot : slots_) slot->refuse_waiting(lock, "the engine is shutting down");
}

Generator& ModelSwapper::generator(size_t index) { return *slots_[index]; }

void ModelSwapper::work() {
  Lock lock(mutex_);
  while (!stopping_) {
    const std::vector<Slot*> wanted = waiting_for_a_load();
    const std::optional<Clock::time_point> look_again = drain_for(wanted.empty() ? nullptr : wanted.front());
    const auto resumes = [](const std::unique_ptr<Slot>& slot) { return slot->accepts() && slot->first_waiting(); };
    if (const auto resumed = std::ranges::find_if(slots_, resumes); resumed != slots_.end()) {
      (*resumed)->admit(lock);
      continue;
    }
    // A later one may pass the first, if it can then stay beside it.
    const auto comes_in = [&](Slot* slot) {
      return (slot == wanted.front() || fit({slot, wanted.front()})) && swap_in(*slot, lock);
    };
    if (std::ranges::any_of(wanted, comes_in)) continue;
    if (look_again) {
      changed_.wait_until(lock, *look_again);
    } else {
      changed_.wait(lock);
    }
  }
}

std::optional<Clock::time_point> ModelSwapper::drain_for(Slot* wanted) {
  const std::vector<Slot*> leaving = wanted == nullptr ? std::vector<Slot*>() : who_must_leave(*wanted);
  std::optional<Clock::time_point> next_end;
  for (const std::unique_ptr<Slot>& slot : slots_) {
    const bool leaves = std::ranges::count(leaving, slot.get()) != 0;
    const bool turn_is_over = Clock::now() >= slot->turn_end();
    slot->drain(leaves && turn_is_over);
    if (leaves && !turn_is_over) next_end = std::min(next_end.value_or(slot->turn_end()), slot->turn_end());
  }
  return next_end;
}

bool ModelSwapper::swap_in(Slot& wanted, Lock& lock) {
  const std::vector<Slot*> leaving = who_must_leave(wanted);
  // A model that has failed stays, so that the server sees it.
  if (!std::ranges::all_of(leaving, [](const Slot* slot) { return slot->idle() && !slot->failed(); })) return false;
  for (Slot* slot : leaving) slot->drain(true);
  for (Slot* slot : leaving) {
    log_info("unloading {}, to make room for {}", printable(slot->model().name), printable(wanted.model().name));
    slot->unload(lock);
  }
  wanted.admit(lock);
  return true;
}

// The longest first.
std::vector<ModelSwapper::Slot*> ModelSwapper::waiting_for_a_load() const {
  std::vector<Slot*> wanted;
  for (const std::unique_ptr<Slot>& slot : slots_) {
    if (!slot->loaded() && slot->first_waiting()) wanted.push_back(slot.get());
  }
  std::ranges::sort(wanted, {}, &Slot::first_waiting);
  return wanted;
}

bool ModelSwapper::fit(const std::vector<Slot*>& together) const {
  BytesByDevice room = capacity_;
  for (const Slot* slot : together) {
    for (const auto& [device, bytes] : slot->model().bytes) room[device] -= bytes;
  }
  return std::ranges::all_of(room, [](const auto& left) { return left.second >= 0; });
}

// Each that is loaded stays if it can, the most valued first.
std::vector<ModelSwapper::Slot*> ModelSwapper::who_must_leave(Slot& wanted) const {
  std::vector<Slot*> loaded;
  for (const std::unique_ptr<Slot>& slot : slots_) {
    if (slot->loaded()) loaded.push_back(slot.get());
  }
  std::ranges::sort(loaded, std::greater(), &Slot::worth);
  std::vector<Slot*> staying = {&wanted};
  std::vector<Slot*> leaving;
  for (Slot* slot : loaded) {
    staying.push_back(slot);
    if (fit(staying)) continue;
    staying.pop_back();
    leaving.push_back(slot);
  }
  return leaving;
}

}  // namespace nibble
