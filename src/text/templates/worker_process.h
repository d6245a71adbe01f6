#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

#include "base/error.h"

namespace nibble {

inline constexpr int64_t kMaxWorkerBytes = int64_t{512} << 20;

// The worker died of a job. The message continues a sentence about that job: "took more than 5 seconds".
class WorkerDied : public Error {
 public:
  using Error::Error;
};

// This program, started again to do work that may overflow its stack, exhaust its memory or never end.
class WorkerProcess {
 public:
  using Job = std::string (*)(std::string_view code, std::string_view input);

  // Call it before main. It returns unless this process is a worker, which then runs `job` for its parent.
  static void serve_if_worker(std::string_view program_name, Job job);

  WorkerProcess();
  ~WorkerProcess();
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  // Gives the job's result or throws its error.
  std::string run(std::string_view code, std::string_view input, std::chrono::seconds processor_time);
  // False once it has died, or has kept so much memory that it should make way for another.
  bool is_usable() const;

 private:
  [[noreturn]] void report_death(std::chrono::seconds processor_time);

  pid_t id_ = 0;
  int socket_ = -1;
  bool worn_ = false;
};

}  // namespace nibble
