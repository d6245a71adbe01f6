#include <mpi.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <csignal>
#include <deque>
#include <exception>
#include <numeric>
#include <optional>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/stopwatch.h"
#include "parallel/communicator.h"

namespace nibble {
namespace {

constexpr int kMessageTag = 0;
constexpr int kFailureTag = 1;

// MPI's own waiting keeps a core busy, even while the server is idle.
template <class Condition>
void wait_until(const Condition& holds) {
  constexpr double kSpinSeconds = 0.02;
  for (const Stopwatch waited; !holds();) {
    if (waited.seconds() < kSpinSeconds) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
  }
}

bool is_done(MPI_Request& request) {
  int done = 0;
  return MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0;
}

void wait_for(MPI_Request& request) {
  wait_until([&] { return is_done(request); });
}

// When a process dies, the others hear of it only by a SIGTERM from mpirun, shortly before it kills them.
class JobEnd {
 public:
  // Once the server has a handler of its own, which still runs. Without one, the signal ends the process.
  static void watch() {
    if (server_handler != nullptr) return;
    struct sigaction action{};
    sigaction(SIGTERM, nullptr, &action);
    if ((action.sa_flags & SA_SIGINFO) != 0 || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
    server_handler = action.sa_handler;
    action.sa_flags |= SA_SIGINFO;
    action.sa_sigaction = [](int signal, siginfo_t* info, void* /*context*/) {
      if (info->si_pid == getppid()) begun = true;
      server_handler.load()(signal);
    };
    sigaction(SIGTERM, &action, nullptr);
  }

  // mpirun kills them all as soon as one more has ended, so the other ranks leave rank 0 time to tell its clients.
  static void linger() {
    struct sigaction action{};
    action.sa_flags = SA_RESETHAND;
    action.sa_handler = [](int signal) {
      constexpr timespec kDelay{0, 500'000'000};
      nanosleep(&kDelay, nullptr);
      raise(signal);
    };
    sigaction(SIGTERM, &action, nullptr);
  }

  static void throw_if_begun() {
    if (begun) throw RankLost("mpirun is ending the job");
  }

 private:
  static inline std::atomic<void (*)(int)> server_handler = nullptr;
  static inline std::atomic<bool> begun = false;
};

int count_of(size_t size) {
  if (size > INT_MAX) {
    fail("a message between ranks has {} elements, and MPI allows {}. Lower --max-num-seqs", size, INT_MAX);
  }
  return static_cast<int>(size);
}

// An error inside MPI ends the whole job, with a message that names the rank.
class MpiCommunicator final : public Communicator {
 public:
  explicit MpiCommunicator(MPI_Comm group) : group_(group) {
    MPI_Comm_rank(group_, &rank_);
    MPI_Comm_size(group_, &size_);
    if (group_ == MPI_COMM_WORLD && rank_ != 0) JobEnd::linger();
  }

  // Leaving without MPI_Finalize is what tells mpirun to end the other ranks. One that is out of memory may not
  // even have got as far as abandoning them.
  ~MpiCommunicator() override {
    if (group_ == MPI_COMM_WORLD && !abandoned_ && std::uncaught_exceptions() == 0) MPI_Finalize();
  }

  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_reduce(std::span<float> values) override {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), count_of(values.size()), MPI_FLOAT, MPI_SUM, group_);
  }

  std::vector<Bytes> all_gather(std::span<const std::byte> part) override { return exchange(part, true); }
  std::vector<Bytes> gather(std::span<const std::byte> part) override { return exchange(part, false); }

  void send(int to, Bytes message) override { post(to, std::move(message), kMessageTag); }

  Bytes receive(int from) override {
    if (rank_ == 0) JobEnd::watch();
    std::optional<Bytes> message;
    wait_until([&] {
      if (const std::optional<Bytes> cause = take(MPI_ANY_SOURCE, kFailureTag)) {
        abandoned_ = true;
        throw RankFailure(std::string(reinterpret_cast<const char*>(cause->data()), cause->size()));
      }
      JobEnd::throw_if_begun();
      return (message = take(from, kMessageTag)).has_value();
    });
    return std::move(*message);
  }

  void flush() override {
    wait_until([&] { return forget_sent(); });
  }

  std::unique_ptr<Communicator> split(int group_size) override {
    MPI_Comm group = MPI_COMM_NULL;
    MPI_Comm_split(group_, rank_ / group_size, rank_, &group);
    return std::make_unique<MpiCommunicator>(group);
  }

  // Rank 0 gives the cause to its clients, if it is waiting for a message.
  void abandon(std::string_view cause) override {
    constexpr double kMaxSeconds = 0.5;
    if (std::exchange(abandoned_, true) || rank_ == 0) return;
    const auto text = std::as_bytes(std::span(cause));
    post(0, {text.begin(), text.end()}, kFailureTag);
    wait_until([&, waited = Stopwatch()] { return forget_sent() || waited.seconds() > kMaxSeconds; });
  }

 private:
  struct Outgoing {
    Bytes message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  void post(int to, Bytes message, int tag) {
    forget_sent();
    const int length = count_of(message.size());
    Outgoing& sent = outgoing_.emplace_back(Outgoing{std::move(message)});
    MPI_Isend(sent.message.data(), length, MPI_BYTE, to, tag, group_, &sent.request);
  }

  // Whether that was all of them.
  bool forget_sent() {
    while (!outgoing_.empty() && is_done(outgoing_.front().request)) outgoing_.pop_front();
    return outgoing_.empty();
  }

  std::optional<Bytes> take(int from, int tag) {
    int found = 0;
    MPI_Status status;
    MPI_Iprobe(from, tag, group_, &found, &status);
    if (found == 0) return std::nullopt;
    int length = 0;
    MPI_Get_count(&status, MPI_BYTE, &length);
    incoming_ = Bytes(length);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Irecv(incoming_.data(), length, MPI_BYTE, status.MPI_SOURCE, tag, group_, &request);
    // A long message is only announced at first, and its sender may die before the rest.
    wait_until([&] {
      if (is_done(request)) return true;
      JobEnd::throw_if_begun();
      return false;
    });
    return std::move(incoming_);
  }

  std::vector<Bytes> exchange(std::span<const std::byte> part, bool to_all) const {
    const int length = count_of(part.size());
    std::vector<int> lengths(size_);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, group_, &request);
    wait_for(request);

    const bool receives = to_all || rank_ == 0;
    const int total = count_of(std::accumulate(lengths.begin(), lengths.end(), size_t{0}));
    std::vector<int> starts(size_);
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
    Bytes joined(receives ? total : 0);
    if (to_all) {
      MPI_Allgatherv(part.data(), length, MPI_BYTE, joined.data(), lengths.data(), starts.data(), MPI_BYTE, group_);
    } else {
      MPI_Gatherv(part.data(), length, MPI_BYTE, joined.data(), lengths.data(), starts.data(), MPI_BYTE, 0, group_);
    }
    std::vector<Bytes> parts;
    for (int other = 0; receives && other < size_; ++other) {
      parts.emplace_back(joined.begin() + starts[other], joined.begin() + starts[other] + lengths[other]);
    }
    return parts;
  }

  MPI_Comm group_;
  std::deque<Outgoing> outgoing_;
  Bytes incoming_;  // outlives a receive that is given up
  int rank_ = 0;
  int size_ = 0;
  bool abandoned_ = false;
};

}  // namespace
}  // namespace nibble

extern "C" nibble::Communicator* nibble_open_mpi_communicator() {
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  if (provided < MPI_THREAD_SERIALIZED) nibble::fail("this Open MPI was built without support for threads");
  return new nibble::MpiCommunicator(MPI_COMM_WORLD);
}
