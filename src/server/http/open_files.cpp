#include "server/http/open_files.h"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>

#include "base/log/log.h"

namespace nibble {
namespace {

constexpr size_t kSpareFiles = 32;  // for whatever else the process opens later

size_t count_open_files() {
  std::error_code ignored;
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd", ignored), {});
}

}  // namespace

size_t make_room_for_connections(size_t wanted) {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return wanted;
  const size_t others = count_open_files() + kSpareFiles;
  const rlimit raised{std::clamp<rlim_t>(wanted + others, limit.rlim_cur, limit.rlim_max), limit.rlim_max};
  if (setrlimit(RLIMIT_NOFILE, &raised) == 0) limit = raised;
  if (limit.rlim_cur >= wanted + others) return wanted;
  const size_t room = std::max<size_t>(limit.rlim_cur, others + 2) - others;
  log_warning(
      "the limit on open files is {}, which leaves room for {} connections; more will wait. `ulimit -n {}` allows all "
      "{}",
      limit.rlim_cur, room, wanted + others, wanted);
  return room;
}

}  // namespace nibble
