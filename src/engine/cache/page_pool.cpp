#include "engine/cache/page_pool.h"

#include "engine/cache/host_cache.h"

namespace nibble {

int32_t PagePool::allocate() {
  int32_t page = 0;
  if (!blank_.empty()) {
    page = blank_.back();
    blank_.pop_back();
  } else if (std::ssize(pages_) < size_) {
    page = static_cast<int32_t>(pages_.size());
    pages_.emplace_back();
  } else {
    page = idle_.front();
    idle_.pop_front();
    published_.erase(*pages_[page].key);
  }
  pages_[page] = {.holders = 1};
  ++held_;
  if (host_ != nullptr) host_->overwrite(page);
  return page;
}

void PagePool::hold(int32_t page) {
  if (pages_[page].holders++ > 0) return;
  idle_.erase(pages_[page].place_in_idle);
  ++held_;
}

void PagePool::release(int32_t page) {
  if (--pages_[page].holders > 0) return;
  --held_;
  if (pages_[page].key) {
    pages_[page].place_in_idle = idle_.insert(idle_.end(), page);
    if (host_ != nullptr) host_->keep(page, *pages_[page].key);
  } else {
    blank_.push_back(page);
  }
}

void PagePool::publish(int32_t page, const PageKey& key) {
  if (!published_.try_emplace(key, page).second) return;
  pages_[page].key = key;
  if (host_ != nullptr) host_->keep(page, key);
}

void PagePool::forget(const PageKey& key) {
  const std::optional<int32_t> page = find(key);
  if (!page || pages_[*page].holders != 0) return;
  idle_.erase(pages_[*page].place_in_idle);
  published_.erase(key);
  blank_.push_back(*page);
  if (host_ != nullptr) host_->forget(key);
}

std::optional<int32_t> PagePool::find(const PageKey& key) const {
  const auto found = published_.find(key);
  return found == published_.end() ? std::nullopt : std::optional(found->second);
}

bool PagePool::can_load(const PageKey& key) const {
  return published_.contains(key) || (host_ != nullptr && host_->has(key));
}

}  // namespace nibble
