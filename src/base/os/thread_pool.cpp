#include "base/os/thread_pool.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace nibble {
namespace {

constexpr int kSpinsBetweenYields = 256;
// Long enough to span the gap between two decode steps.
constexpr std::chrono::microseconds kTimeBeforeSleep{500};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

bool changes_soon(const std::atomic<uint32_t>& value, uint32_t old) {
  for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
    if (value.load(std::memory_order_acquire) != old) return true;
    relax();
  }
  return false;
}

void wait_for_change(const std::atomic<uint32_t>& value, uint32_t old) {
  if (changes_soon(value, old)) return;
  const auto deadline = std::chrono::steady_clock::now() + kTimeBeforeSleep;
  while (std::chrono::steady_clock::now() < deadline) {
    // The thread that this one waits for may need its core.
    std::this_thread::yield();
    if (changes_soon(value, old)) return;
  }
  value.wait(old);
}

}  // namespace

ThreadPool::ThreadPool(int threads) : runs_(std::max(threads, 1)) {
  for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { work(thread); });
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++job_;
  job_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::for_each(int64_t count, Task task) {
  if (count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  task_ = &task;
  unfinished_.store(count, std::memory_order_relaxed);
  const uint32_t finished = finished_job_;
  int64_t start = 0;
  for (int thread = 0; thread < size(); ++thread) {
    const int64_t end = (count * (thread + 1) + size() - 1) / size();
    runs_[thread].end = end;
    runs_[thread].left.store(end - std::exchange(start, end), std::memory_order_release);
  }
  ++job_;
  job_.notify_all();
  drain(0);
  wait_for_change(finished_job_, finished);
  if (failed_) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::work(int thread) {
  for (uint32_t seen = 0;;) {
    wait_for_change(job_, seen);
    seen = job_;
    if (stopping_) return;
    drain(thread);
  }
}

void ThreadPool::drain(int thread) {
  int64_t done = 0;
  for (size_t offset = 0; offset < runs_.size(); ++offset) {
    Run& run = runs_[(thread + offset) % runs_.size()];
    while (run.left.load(std::memory_order_relaxed) > 0) {
      const int64_t left = run.left.fetch_sub(1, std::memory_order_acquire);
      if (left <= 0) break;
      run_task(run.end - left, thread);
      ++done;
    }
  }
  if (done != 0 && unfinished_.fetch_sub(done) == done) {
    ++finished_job_;
    finished_job_.notify_one();
  }
}

void ThreadPool::run_task(int64_t index, int thread) {
  if (failed_.load(std::memory_order_relaxed)) return;
  try {
    (*task_)(index, thread);
  } catch (...) {
    const std::lock_guard lock(failure_mutex_);
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

}  // namespace nibble
