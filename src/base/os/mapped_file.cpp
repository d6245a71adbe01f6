#include "base/os/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <csignal>
#include <map>
#include <mutex>
#include <system_error>

#include "base/error.h"

namespace nibble {
namespace {

struct Mapping {
  const std::byte* end = nullptr;
  std::string last_words;  // made ahead, as a signal handler cannot allocate
};

struct Mappings {
  std::mutex mutex;
  std::map<const std::byte*, Mapping, std::greater<>> by_start;  // highest first

  const Mapping* holding(std::span<const std::byte> range) const {
    const auto file = by_start.lower_bound(range.data());
    return file == by_start.end() || range.data() + range.size() > file->second.end ? nullptr : &file->second;
  }
};

Mappings& mappings() {
  static Mappings all;
  return all;
}

// Reading a page that the file no longer has raises SIGBUS, and no read can be resumed from there. No thread reads a
// file while it holds the lock, so this may wait for it.
void on_bus_error(int signal, siginfo_t* info, void* /*context*/) {
  if (info->si_code == BUS_ADRERR) {
    const std::scoped_lock lock(mappings().mutex);
    if (const Mapping* file = mappings().holding({static_cast<const std::byte*>(info->si_addr), 1})) {
      [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, file->last_words.data(), file->last_words.size());
      _exit(EXIT_FAILURE);
    }
  }
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void catch_bus_errors() {
  struct sigaction action{};
  action.sa_sigaction = on_bus_error;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGBUS, &action, nullptr);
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
  if (mappings().by_start.empty()) catch_bus_errors();
  mappings().by_start[bytes().data()] = {
      bytes().data() + size_,
      fmt::format("nibble: {} was cut short, or its disk failed, while it was in use. Restore it and start again. To "
                  "replace a model that is being served, rename new files over the old ones\n",
                  printable(path.string(), PATH_MAX))};
}

MappedFile::~MappedFile() {
  const std::scoped_lock lock(mappings().mutex);
  mappings().by_start.erase(bytes().data());
  if (data_ != nullptr) munmap(data_, size_);
}

void MappedFile::evict(std::span<const std::byte> range) {
  {
    const std::scoped_lock lock(mappings().mutex);
    // Dropping pages of any other memory would zero them.
    if (mappings().holding(range) == nullptr) return;
  }
  const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  const size_t into_page = reinterpret_cast<uintptr_t>(range.data()) % page;
  madvise(const_cast<std::byte*>(range.data() - into_page), range.size() + into_page, MADV_DONTNEED);
}

}  // namespace nibble
