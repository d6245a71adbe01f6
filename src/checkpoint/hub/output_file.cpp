#include "checkpoint/hub/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace nibble::hub {

OutputFile::OutputFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  std::filesystem::create_directories(path_.parent_path(), error);
  if (error) fail_to_write(error.value());
  descriptor_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor_ < 0) fail_to_write(errno);
  size_ = lseek(descriptor_, 0, SEEK_END);
}

OutputFile::~OutputFile() { close(descriptor_); }

bool OutputFile::is_at(const std::filesystem::path& path) const {
  struct stat ours{};
  struct stat named{};
  return fstat(descriptor_, &ours) == 0 && stat(path.c_str(), &named) == 0 && ours.st_dev == named.st_dev &&
         ours.st_ino == named.st_ino;
}

void OutputFile::append(std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = pwrite(descriptor_, bytes.data(), bytes.size(), size_);
    if (written < 0 && errno == EINTR) continue;
    if (written < 0) fail_to_write(errno);
    bytes.remove_prefix(written);
    size_ += written;
  }
}

void OutputFile::resize(int64_t size) {
  if (ftruncate(descriptor_, size) != 0) fail_to_write(errno);
  size_ = size;
}

void OutputFile::sync() {
  if (fdatasync(descriptor_) != 0 && errno != EINVAL) fail_to_write(errno);
}

bool OutputFile::try_lock() {
  // Some network file systems have no locks. A download must be right without one.
  if (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) return errno != EWOULDBLOCK && errno != EINTR;
  struct stat status{};
  return fstat(descriptor_, &status) != 0 || status.st_nlink > 0;
}

void OutputFile::fail_to_write(int cause) const {
  const bool full = cause == ENOSPC || cause == EDQUOT;
  fail("cannot write {}: {}. {}", printable(path_.string()), std::generic_category().message(cause),
       full ? "The disk is full: make room, and the download will resume, or set HF_HOME to a folder on another disk"
            : "HF_HOME chooses the folder for downloads");
}

}  // namespace nibble::hub
