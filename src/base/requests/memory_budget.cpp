#include "base/requests/memory_budget.h"

#include <algorithm>
#include <atomic>
#include <limits>

namespace nibble {
namespace {

constexpr size_t kMaxUncountedBytes = size_t{8} << 10;
constexpr size_t kMaxSmallLeaseBytes = size_t{2} << 20;

std::atomic<size_t> budget = std::numeric_limits<size_t>::max();
std::atomic<size_t> leased = 0;

size_t counted(size_t bytes) { return bytes > kMaxUncountedBytes ? bytes : 0; }

}  // namespace

void set_memory_budget(size_t bytes) { budget = bytes; }

size_t largest_lease() { return budget - budget / 8; }

MemoryLease::~MemoryLease() {
  if (counted(bytes_) > 0) leased -= bytes_;
}

void MemoryLease::resize(size_t bytes) {
  const size_t before = counted(bytes_);
  const size_t after = counted(bytes);
  if (after < before) leased -= before - after;
  if (after > before) {
    const size_t limit = bytes <= kMaxSmallLeaseBytes ? budget.load() : largest_lease();
    size_t total = leased;
    do {
      if (after > limit || total - before > limit - after) throw MemoryShortage(bytes);
    } while (!leased.compare_exchange_weak(total, total - before + after));
  }
  bytes_ = bytes;
}

std::string LeasedText::take() {
  lease_.resize(0);
  return std::exchange(text_, {});
}

void LeasedText::grow(size_t size) {
  const size_t capacity = std::max(size, 2 * text_.capacity());
  lease_.resize(text_.capacity() + capacity);  // both exist while the text moves
  text_.reserve(capacity);
  lease_.resize(capacity);
}

}  // namespace nibble
