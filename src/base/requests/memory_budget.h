#pragma once

#include <cstddef>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

// The memory that requests may hold, all together. Work leases what it may need before it allocates, since a failure
// after that cannot be caught: a cgroup kills the process, and Rust aborts it.
namespace nibble {

// There is no limit until this is called.
void set_memory_budget(size_t bytes);
// A little of the budget is kept for small leases, so that large requests cannot crowd out the rest.
size_t largest_lease();

class MemoryShortage : public std::runtime_error {
 public:
  explicit MemoryShortage(size_t wanted) : std::runtime_error("the memory budget is spent"), wanted_(wanted) {}

  size_t wanted() const { return wanted_; }

 private:
  size_t wanted_;
};

// A part of the budget. One of a few KiB is not counted, and so never fails.
class MemoryLease {
 public:
  MemoryLease() = default;
  explicit MemoryLease(size_t bytes) { resize(bytes); }
  MemoryLease(MemoryLease&& other) noexcept : bytes_(std::exchange(other.bytes_, 0)) {}
  MemoryLease& operator=(MemoryLease&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~MemoryLease();

  // Throws a MemoryShortage, and stays as it was, if it cannot grow.
  void resize(size_t bytes);
  size_t bytes() const { return bytes_; }

 private:
  size_t bytes_ = 0;
};

// A text that leases its memory as it grows.
class LeasedText {
 public:
  LeasedText() = default;
  explicit LeasedText(std::string text) : lease_(text.capacity()), text_(std::move(text)) {}

  LeasedText& operator+=(std::string_view more) {
    if (text_.size() + more.size() > text_.capacity()) grow(text_.size() + more.size());
    text_ += more;
    return *this;
  }

  const std::string& text() const { return text_; }
  size_t size() const { return text_.size(); }
  bool empty() const { return text_.empty(); }
  size_t leased_bytes() const { return lease_.bytes(); }
  // Ends the lease too.
  std::string take();

 private:
  void grow(size_t size);

  MemoryLease lease_;
  std::string text_;
};

}  // namespace nibble
