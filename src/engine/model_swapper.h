#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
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
  Slot* longest_waiting() const;
  bool fits(const Slot& wanted, const std::vector<Slot*>& leaving) const;
  std::vector<Slot*> who_must_leave(const Slot& wanted) const;

  BytesByDevice capacity_;
  std::mutex mutex_;  // for all the slots too
  std::condition_variable changed_;
  bool stopping_ = false;
  RequestId next_id_ = 1;
  std::vector<std::unique_ptr<Slot>> slots_;
  std::thread thread_;
};

}  // namespace nibble
