#include "cli/commands/serve/server_process.h"

#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <thread>

#include "base/log/background_log.h"
#include "base/log/log.h"
#include "base/os/limits.h"

namespace nibble {
namespace {

constexpr int64_t kMinRequestMemory = int64_t{32} << 20;
constexpr int64_t kMinSpareBesideCache = int64_t{512} << 20;  // a cache is seldom full, and long prompts must still fit
constexpr int64_t kMaxRequestMemory = int64_t{8} << 30;
constexpr int64_t kMinMemoryForArenas = int64_t{4} << 30;
constexpr std::chrono::seconds kMaxTeardown(5);

}  // namespace

void prepare_to_serve() {
  // Otherwise a socket would take the number of a closed stream, and the log would go to it.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  // A terminal that closes, and each way in which a write to the log can raise a signal.
  for (const int ignored : {SIGHUP, SIGPIPE, SIGXFSZ, SIGTTOU}) std::signal(ignored, SIG_IGN);
  // Each thread's own arena takes 64 MiB of address space, and may keep as much memory that no other can use.
  if (address_space_limit() || available_memory() < kMinMemoryForArenas) mallopt(M_ARENA_MAX, 1);
  start_background_log();
}

size_t memory_for_requests(int64_t untouched_bytes) {
  const int64_t available = available_memory();
  int64_t spare = std::max(available - untouched_bytes, std::min(available, kMinSpareBesideCache));
  if (const auto limit = address_space_limit()) spare = std::min(spare, *limit - address_space_used());
  // The rest is for grammars, the server's threads, the allocator's waste, and all that is too small to count.
  return std::clamp(spare / 2, kMinRequestMemory, kMaxRequestMemory);
}

void exit_now(int status) {
  flush_log();
  std::_Exit(status);
}

void exit_soon(int status) {
  std::thread([status] {
    std::this_thread::sleep_for(kMaxTeardown);
    log_warning("the engine has not stopped after {} seconds, so the process ends without it", kMaxTeardown.count());
    exit_now(status);
  }).detach();
}

}  // namespace nibble
