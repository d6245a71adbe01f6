#include "engine/adapter_slots.h"

#include <algorithm>

#include "plan/adapters/adapter.h"

namespace nibble {

int AdapterSlots::slot_of(const Adapter& adapter) const {
  const auto found = std::ranges::find(slots_, adapter.id(), &Slot::adapter);
  return found == slots_.end() ? kAbsent : static_cast<int>(found - slots_.begin());
}

int AdapterSlots::least_busy() const {
  const auto use = [](const Slot& slot) { return std::pair(slot.users, slot.last_used); };
  return static_cast<int>(std::ranges::min_element(slots_, {}, use) - slots_.begin());
}

bool AdapterSlots::has_room_for(const Adapter* adapter) const {
  if (adapter == nullptr) return true;
  const int slot = slot_of(*adapter);
  return slot == kAbsent ? slots_[least_busy()].users == 0 : slot != draining_;
}

void AdapterSlots::queue(const Adapter* adapter) {
  if (draining_ == kAbsent && !has_room_for(adapter)) draining_ = least_busy();
}

int AdapterSlots::hold(const std::shared_ptr<const Adapter>& adapter) {
  if (!adapter) return kAbsent;
  int slot = slot_of(*adapter);
  if (slot == kAbsent) {
    slot = least_busy();
    slots_[slot].adapter = adapter->id();
    loads_.push_back({slot, adapter});
  }
  ++slots_[slot].users;
  return slot;
}

void AdapterSlots::release(int slot) {
  if (slot == kAbsent) return;
  --slots_[slot].users;
  slots_[slot].last_used = ++releases_;
}

}  // namespace nibble
