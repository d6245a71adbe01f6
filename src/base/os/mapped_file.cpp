#include "base/os/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <map>
#include <mutex>
#include <system_error>

#include "base/error.h"

namespace nibble {
namespace {

// Dropping pages of any other memory would zero them.
struct Mappings {
  std::mutex mutex;
  std::map<const std::byte*, const std::byte*, std::greater<>> ends;  // by start, highest first
};

Mappings& mappings() {
  static Mappings all;
  return all;
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) {
  // O_NONBLOCK keeps a named pipe from hanging the open.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail("cannot open {}: {}", path.string(), std::generic_category().message(errno));
  struct stat status{};
  const bool regular = fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  if (regular && status.st_size > 0) {
    size_ = static_cast<size_t>(status.st_size);
    data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  }
  const int cause = errno;
  close(descriptor);
  if (!regular) fail("cannot read {}: it is not a regular file", path.string());
  if (data_ == MAP_FAILED) fail("cannot map {}: {}", path.string(), std::generic_category().message(cause));
  const std::scoped_lock lock(mappings().mutex);
  mappings().ends[bytes().data()] = bytes().data() + size_;
}

MappedFile::~MappedFile() {
  const std::scoped_lock lock(mappings().mutex);
  mappings().ends.erase(bytes().data());
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::evict(std::span<const std::byte> range) {
  {
    const std::scoped_lock lock(mappings().mutex);
    const auto file = mappings().ends.lower_bound(range.data());
    if (file == mappings().ends.end() || range.data() + range.size() > file->second) return;
  }
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t into_page = reinterpret_cast<uintptr_t>(range.data()) % page;
  madvise(const_cast<std::byte*>(range.data() - into_page), range.size() + into_page, MADV_DONTNEED);
}

}  // namespace nibble
