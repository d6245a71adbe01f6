#include "text/templates/worker_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <vector>

#include "base/os/limits.h"
#include "base/requests/memory_budget.h"

namespace nibble {
namespace {

constexpr const char* kWorkerName = "nibble-template";
constexpr int64_t kMaxKeptBytes = int64_t{32} << 20;

struct JobHeader {
  uint64_t code_bytes;
  uint64_t input_bytes;
  int64_t seconds;
};

struct ResultHeader {
  uint64_t bytes;
  uint32_t failed;
  uint32_t worn;
};

// Both are false once the other side has gone.
bool send_all(int socket, const void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = send(socket, static_cast<const char*>(data) + done, size - done, MSG_NOSIGNAL);
    if (count < 0 && errno != EINTR) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

bool receive_all(int socket, void* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = recv(socket, static_cast<char*>(data) + done, size - done, MSG_WAITALL);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    done += std::max<ssize_t>(count, 0);
  }
  return true;
}

// The server's sockets, which must close when it closes them. glibc has closefrom only from 2.34.
void close_inherited_files() {
  std::vector<int> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    descriptors.push_back(std::stoi(entry.path().filename()));
  }
  for (const int descriptor : descriptors) {
    if (descriptor > STDERR_FILENO) close(descriptor);
  }
}

void confine(int64_t bytes) {
  close_inherited_files();
  // Where a container runs out of memory first, the kernel should end this process and not its parent.
  std::ofstream("/proc/self/oom_score_adj") << 1000;
  prctl(PR_SET_NAME, kWorkerName);
  rlimit limit{};
  setrlimit(RLIMIT_CORE, &limit);
  getrlimit(RLIMIT_AS, &limit);
  limit.rlim_cur = std::min<rlim_t>(limit.rlim_cur, bytes);
  setrlimit(RLIMIT_AS, &limit);

  // It ends when its parent does, so that requests can still finish during a shutdown.
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, SIG_IGN);
  for (const int signal : {SIGPROF, SIGSEGV}) std::signal(signal, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

bool serve_one(WorkerProcess::Job job, int64_t bytes_at_start) {
  JobHeader header{};
  if (!receive_all(STDIN_FILENO, &header, sizeof header)) return false;
  const itimerval timer{.it_interval = {}, .it_value = {.tv_sec = header.seconds, .tv_usec = 0}};
  setitimer(ITIMER_PROF, &timer, nullptr);
  std::string text(header.code_bytes + header.input_bytes, '\0');
  if (!receive_all(STDIN_FILENO, text.data(), text.size())) return false;

  ResultHeader result{};
  try {
    const std::string_view both = text;
    text = job(both.substr(0, header.code_bytes), both.substr(header.code_bytes));
  } catch (const Error& error) {
    text = error.what();
    result.failed = 1;
  }
  result.bytes = text.size();
  result.worn = static_cast<uint32_t>(address_space_used() > bytes_at_start + kMaxKeptBytes);
  return send_all(STDIN_FILENO, &result, sizeof result) && send_all(STDIN_FILENO, text.data(), text.size());
}

// Not fork, which would copy the page tables of a loaded model, and the locks that other threads hold.
int spawn(pid_t& id, int socket) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  std::string name = kWorkerName;
  const std::array<char*, 2> arguments = {name.data(), nullptr};
  const int error = posix_spawn(&id, "/proc/self/exe", &files, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  return error;
}

int wait_for(pid_t id) {
  int status = 0;
  while (waitpid(id, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

}  // namespace

void WorkerProcess::serve_if_worker(std::string_view program_name, Job job) {
  if (program_name != kWorkerName) return;
  const int64_t bytes_at_start = address_space_used();
  confine(bytes_at_start + kMaxWorkerBytes);
  while (serve_one(job, bytes_at_start)) {
  }
  _exit(0);
}

WorkerProcess::WorkerProcess() {
  std::array<int, 2> ends{};
  int error = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0 ? 0 : errno;
  if (error == 0) {
    error = spawn(id_, ends[1]);
    close(ends[1]);
    if (error != 0) close(ends[0]);
  }
  // Not an Error, since neither the request nor the template is at fault.
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start a process for chat templates");
  socket_ = ends[0];
}

WorkerProcess::~WorkerProcess() {
  close(socket_);
  if (id_ == 0) return;
  kill(id_, SIGKILL);
  wait_for(id_);
}

bool WorkerProcess::is_usable() const {
  pollfd closed{.fd = socket_, .events = POLLIN, .revents = 0};
  return !worn_ && poll(&closed, 1, 0) == 0;
}

std::string WorkerProcess::run(std::string_view code, std::string_view input, std::chrono::seconds processor_time) {
  worn_ = true;  // until all of the result is read
  const JobHeader header{code.size(), input.size(), processor_time.count()};
  ResultHeader result{};
  if (!send_all(socket_, &header, sizeof header) || !send_all(socket_, code.data(), code.size()) ||
      !send_all(socket_, input.data(), input.size()) || !receive_all(socket_, &result, sizeof result)) {
    report_death(processor_time);
  }
  const MemoryLease lease(result.bytes);
  std::string text(result.bytes, '\0');
  if (!receive_all(socket_, text.data(), text.size())) report_death(processor_time);
  worn_ = result.worn != 0;
  if (result.failed != 0) throw Error(text);
  return text;
}

void WorkerProcess::report_death(std::chrono::seconds processor_time) {
  const int status = wait_for(id_);
  id_ = 0;
  switch (WIFSIGNALED(status) ? WTERMSIG(status) : 0) {
    case SIGPROF: throw WorkerDied(fmt::format("took more than {} s of processor time", processor_time.count()));
    case SIGSEGV: throw WorkerDied("overflowed its stack: an expression or a value is nested too deeply");
    case SIGABRT: throw WorkerDied(fmt::format("needed more than {} of memory", format_bytes(kMaxWorkerBytes)));
    case SIGKILL: throw WorkerDied("was killed, as happens when the machine or its container runs out of memory");
    default: throw WorkerDied(fmt::format("ended its process, with the wait status {}", status));
  }
}

}  // namespace nibble
