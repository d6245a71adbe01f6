#include "backend/cpu/memory.h"

#include <sys/mman.h>

#include <cerrno>
#include <cstring>

#include "base/error.h"

namespace nibble::cpu {

Memory::Memory(int64_t bytes) : bytes_(bytes) {
  if (bytes == 0) return;
  constexpr int64_t kHugePage = 2 << 20;
  const bool huge = bytes >= kHugePage;
  auto length = static_cast<size_t>(bytes + (huge ? kHugePage : 0));
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    fail("Cannot allocate {} of memory: {}. Free some, or lower --max-model-len.", format_bytes(bytes),
         std::strerror(errno));
  }
  mapping_ = {start, Unmap{length}};
  if (huge) madvise(std::align(kHugePage, bytes, start, length), bytes, MADV_HUGEPAGE);
  data_ = static_cast<std::byte*>(start);
}

void Memory::Unmap::operator()(void* start) const { munmap(start, bytes); }

}  // namespace nibble::cpu
