#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "base/function_ref.h"

namespace nibble {

// Workers spin briefly between jobs, as a decode step starts hundreds of short ones, and sleep when idle. A job never
// waits for a worker that has not joined it, so the pool keeps its pace when there are more threads than cores.
class ThreadPool {
 public:
  using Task = FunctionRef<void(int64_t index, int thread)>;

  // The caller counts as one of `threads`.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Runs `task` for each index below `count` and rethrows the first exception. One caller at a time; no nesting.
  // Each thread takes a run of consecutive indices in order, which suits the prefetcher, and then helps the others.
  void for_each(int64_t count, Task task);

 private:
  // A thread's run of the current job. Whoever lowers `left` from above 0 owns that index, and until it is done the
  // job cannot end: only then may the job's other fields be read.
  struct alignas(64) Run {
    std::atomic<int64_t> left{0};
    int64_t end = 0;
  };

  void work(int thread);
  void drain(int thread);
  void run_task(int64_t index, int thread);

  std::vector<Run> runs_;
  std::mutex failure_mutex_;
  std::exception_ptr failure_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<uint32_t> job_{0};
  const Task* task_ = nullptr;
  alignas(64) std::atomic<int64_t> unfinished_{0};
  std::atomic<uint32_t> finished_job_{0};
  alignas(64) std::vector<std::thread> workers_;
};

}  // namespace nibble
