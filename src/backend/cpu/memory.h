#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace nibble::cpu {

// Zeroed address space that takes memory only as it is touched, in huge pages where the system allows.
class Memory {
 public:
  Memory() = default;
  explicit Memory(int64_t bytes);

  std::byte* data() const { return data_; }

  // Room for `count` values. If it has to grow, what it held is lost.
  template <class T>
  T* fit(int64_t count) {
    const auto bytes = static_cast<int64_t>(count * sizeof(T));
    // Doubling costs only address space.
    if (bytes > bytes_) *this = Memory(2 * bytes);
    return reinterpret_cast<T*>(data_);
  }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(void* start) const;
  };

  std::unique_ptr<void, Unmap> mapping_{nullptr, Unmap{0}};
  std::byte* data_ = nullptr;
  int64_t bytes_ = 0;
};

}  // namespace nibble::cpu
