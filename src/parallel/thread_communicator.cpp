#include "parallel/thread_communicator.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <thread>

#include "base/range.h"
#include "base/stopwatch.h"

namespace nibble {
namespace {

// Ranks usually arrive within microseconds of one another, which is less than waking a thread takes.
constexpr double kSpinSeconds = 200e-6;

// A barrier that a failure breaks for good.
class Barrier {
 public:
  explicit Barrier(int size) : size_(size) {}

  void wait() {
    const uint32_t entered = state_.load();
    if ((entered & kBroken) == 0 && arrived_.fetch_add(1) + 1 == size_) {
      arrived_.store(0);
      state_.fetch_add(kNextRound);
      state_.notify_all();
      return;
    }
    if ((entered & kBroken) == 0) {
      for (const Stopwatch spun; state_.load() == entered && spun.seconds() < kSpinSeconds;) std::this_thread::yield();
      state_.wait(entered);
    }
    if ((state_.load() | kBroken) != (entered | kBroken)) return;
    const std::scoped_lock lock(mutex_);
    throw RankFailure(cause_);
  }

  void break_with(std::string cause) {
    const std::scoped_lock lock(mutex_);
    if (cause_.empty()) cause_ = std::move(cause);
    state_.fetch_or(kBroken);
    state_.notify_all();
  }

 private:
  static constexpr uint32_t kBroken = 1;
  static constexpr uint32_t kNextRound = 2;

  int size_;
  std::atomic<int> arrived_{0};
  std::atomic<uint32_t> state_{0};
  std::mutex mutex_;
  std::string cause_;
};

// The messages to one rank.
class Mailbox {
 public:
  void put(int from, Bytes message) {
    {
      const std::scoped_lock lock(mutex_);
      queues_[from].push_back(std::move(message));
      ++changes_;
    }
    changed_.notify_one();
  }

  Bytes take(int from) {
    std::unique_lock lock(mutex_);
    std::deque<Bytes>& queue = queues_[from];
    if (queue.empty()) {
      const uint32_t seen = changes_;
      lock.unlock();
      for (const Stopwatch spun; changes_ == seen && spun.seconds() < kSpinSeconds;) std::this_thread::yield();
      lock.lock();
    }
    changed_.wait(lock, [&] { return !queue.empty() || !cause_.empty(); });
    if (!cause_.empty()) throw RankFailure(cause_);
    Bytes message = std::move(queue.front());
    queue.pop_front();
    return message;
  }

  void break_with(const std::string& cause) {
    const std::scoped_lock lock(mutex_);
    if (cause_.empty()) cause_ = cause;
    changed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<uint32_t> changes_ = 0;
  std::map<int, std::deque<Bytes>> queues_;  // by sender
  std::string cause_;
};

struct Meeting {
  explicit Meeting(int size) : barrier(size), mailboxes(size), values(size), parts(size) {}

  void break_with(const std::string& cause) {
    const std::scoped_lock lock(mutex);
    barrier.break_with(cause);
    for (Mailbox& mailbox : mailboxes) mailbox.break_with(cause);
    for (const auto& [first, group] : groups) group->break_with(cause);
  }

  std::mutex mutex;
  std::map<int, std::shared_ptr<Meeting>> groups;  // by their first ranks
  Barrier barrier;
  std::vector<Mailbox> mailboxes;
  std::vector<std::span<float>> values;
  std::vector<std::span<const std::byte>> parts;
};

class ThreadCommunicator final : public Communicator {
 public:
  ThreadCommunicator(std::shared_ptr<Meeting> meeting, int rank) : meeting_(std::move(meeting)), rank_(rank) {}

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(meeting_->values.size()); }

  // Each rank sums one stretch, and writes it to all.
  void all_reduce(std::span<float> values) override {
    meeting_->values[rank_] = values;
    meeting_->barrier.wait();
    const Range mine = even_part(std::ssize(values), size(), rank_);
    float* total = meeting_->values.front().data() + mine.first;
    for (int other = 1; other < size(); ++other) {
      const float* addend = meeting_->values[other].data() + mine.first;
      for (int64_t i = 0; i < mine.count; ++i) total[i] += addend[i];
    }
    for (int other = 1; other < size(); ++other) {
      std::copy_n(total, mine.count, meeting_->values[other].data() + mine.first);
    }
    meeting_->barrier.wait();
  }

  std::vector<Bytes> all_gather(std::span<const std::byte> part) override { return exchange(part, true); }
  std::vector<Bytes> gather(std::span<const std::byte> part) override { return exchange(part, rank_ == 0); }

  void send(int to, Bytes message) override { meeting_->mailboxes[to].put(rank_, std::move(message)); }
  Bytes receive(int from) override { return meeting_->mailboxes[rank_].take(from); }
  void flush() override {}

  std::unique_ptr<Communicator> split(int group_size) override {
    std::unique_lock lock(meeting_->mutex);
    std::shared_ptr<Meeting>& group = meeting_->groups[rank_ - rank_ % group_size];
    if (!group) group = std::make_shared<Meeting>(group_size);
    auto own = std::make_unique<ThreadCommunicator>(group, rank_ % group_size);
    lock.unlock();
    meeting_->barrier.wait();  // which throws if a rank failed before the group was there to be told
    return own;
  }

  void abandon(std::string_view cause) override { meeting_->break_with(std::string(cause)); }

 private:
  std::vector<Bytes> exchange(std::span<const std::byte> part, bool receives) {
    meeting_->parts[rank_] = part;
    meeting_->barrier.wait();
    std::vector<Bytes> parts;
    for (int other = 0; receives && other < size(); ++other) {
      parts.emplace_back(meeting_->parts[other].begin(), meeting_->parts[other].end());
    }
    meeting_->barrier.wait();
    return parts;
  }

  std::shared_ptr<Meeting> meeting_;
  int rank_;
};

}  // namespace

std::vector<std::unique_ptr<Communicator>> make_thread_communicators(int size) {
  const auto meeting = std::make_shared<Meeting>(size);
  std::vector<std::unique_ptr<Communicator>> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) ranks.push_back(std::make_unique<ThreadCommunicator>(meeting, rank));
  return ranks;
}

}  // namespace nibble
