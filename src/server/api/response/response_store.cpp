#include "server/api/response/response_store.h"

namespace nibble {
namespace {

constexpr size_t kEntryBytes = 256;

}  // namespace

void ResponseStore::add(const std::string& id, std::string items) {
  items.shrink_to_fit();
  const auto entry = std::make_shared<const std::string>(std::move(items));
  const std::lock_guard lock(mutex_);
  ids_.push_back(id);
  items_[id] = entry;
  for (bytes_ += entry->size() + kEntryBytes; bytes_ > kMaxBytes; ids_.pop_front()) {
    if (const auto oldest = items_.extract(ids_.front())) bytes_ -= oldest.mapped()->size() + kEntryBytes;
  }
}

std::shared_ptr<const std::string> ResponseStore::find(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto found = items_.find(id);
  return found == items_.end() ? nullptr : found->second;
}

}  // namespace nibble
