#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "plan/adapters/adapter_plan.h"

namespace nibble {

struct AdapterLoad {
  int slot = 0;
  std::shared_ptr<const Adapter> adapter;
};

// Which LoRA adapters a device holds. One stays while any running sequence uses it, and then until its slot is wanted.
// A null adapter is the base, which needs no slot.
class AdapterSlots {
 public:
  explicit AdapterSlots(int count) : slots_(count) {}

  bool has_room_for(const Adapter* adapter) const;
  // If there is no room for it, the least busy slot takes no new sequence until the next take_loads(). Otherwise a
  // steady stream for each slot's adapter would keep this one out for ever.
  void queue(const Adapter* adapter);

  // There must be room. Gives its slot, or kAbsent.
  int hold(const std::shared_ptr<const Adapter>& adapter);
  void release(int slot);

  // What must be loaded before the next step.
  std::vector<AdapterLoad> take_loads() {
    draining_ = kAbsent;
    return std::exchange(loads_, {});
  }

 private:
  struct Slot {
    uint64_t adapter = 0;  // its id
    int users = 0;
    int64_t last_used = 0;
  };

  int slot_of(const Adapter& adapter) const;
  int least_busy() const;

  std::vector<Slot> slots_;
  std::vector<AdapterLoad> loads_;
  int draining_ = kAbsent;
  int64_t releases_ = 0;
};

}  // namespace nibble
