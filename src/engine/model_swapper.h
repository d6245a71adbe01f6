#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/request.h"

namespace nibble {

using BytesByDevice = std::map<std::string, int64_t>;

struct SwappedModel {
  std::string name;
  BytesByDevice bytes;
  // What its generator will say, which is needed while there is none.
  int context = 0;
  int vocab = 0;
  bool schedules_by_priority = false;
  // Throws if it cannot. The memory is free again once the result is gone.
  std::function<std::shared_ptr<Generator>()> load;
};

// Keeps as many models in memory as fit, and loads another when a request comes for it. To make room, the idlest leave.
//
// One that is busy first ends the requests that it has, while new ones wait for its next turn. A turn lasts at least a
// few times as long as its load took, so that models in constant demand do not spend their time loading.
class ModelSwapper {
 public:
  // Loads those that fit, in their order, or throws. Each must fit alone.
  ModelSwapper(std::vector<SwappedModel> models, BytesByDevice capacity);
  // Requests that are still waiting or running end with an error.
  ~ModelSwapper();
  ModelSwapper(const ModelSwapper&) = delete;
  ModelSwapper& operator=(const ModelSwapper&) = delete;

  // Takes requests whether or not its model is loaded.
  Generator& generator(size_t index);

 private:
  class Slot;
  using Lock = std::unique_lock<std::mutex>;

  void work();
  std::vector<Slot*> waiting_for_a_load() const;
  bool fit(const std::vector<Slot*>& together) const;
  std::vector<Slot*> who_must_leave(Slot& wanted) const;
  // Gives the time at which another's turn will end, if that matters.
  std::optional<std::chrono::steady_clock::time_point> drain_for(Slot* wanted);
  // Whether it did, which it does only if those that must leave are idle.
  bool swap_in(Slot& wanted, Lock& lock);

  BytesByDevice capacity_;
  std::mutex mutex_;  // for all the slots too
  std::condition_variable changed_;
  bool stopping_ = false;
  RequestId next_id_ = 1;
  std::vector<std::unique_ptr<Slot>> slots_;
  std::thread thread_;
};

}  // namespace nibble
