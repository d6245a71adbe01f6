#include <mpi.h>

#include <chrono>
#include <climits>
#include <numeric>
#include <thread>

#include "base/error.h"
#include "base/stopwatch.h"
#include "parallel/communicator.h"

namespace nibble {
namespace {

// MPI's own waiting keeps a core busy, even while the server is idle.
void wait_for(MPI_Request& request) {
  constexpr double kSpinSeconds = 0.02;
  const Stopwatch waited;
  for (int done = 0; MPI_Test(&request, &done, MPI_STATUS_IGNORE) == MPI_SUCCESS && done == 0;) {
    if (waited.seconds() < kSpinSeconds) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
  }
}

int count_of(size_t size) {
  if (size > INT_MAX) {
    fail("a message between ranks has {} elements, and MPI allows {}. Lower --max-num-seqs", size, INT_MAX);
  }
  return static_cast<int>(size);
}

// An error inside MPI ends the whole job, with a message that names the rank.
class MpiCommunicator final : public Communicator {
 public:
  MpiCommunicator() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
    if (provided < MPI_THREAD_SERIALIZED) fail("this Open MPI was built without support for threads");
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
  }

  // Leaving without MPI_Finalize is what tells mpirun to end the other ranks.
  ~MpiCommunicator() override {
    if (!abandoned_) MPI_Finalize();
  }

  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  void all_reduce(std::span<float> values) override {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), count_of(values.size()), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  }

  std::vector<Bytes> all_gather(std::span<const std::byte> part) override { return exchange(part, true); }
  std::vector<Bytes> gather(std::span<const std::byte> part) override { return exchange(part, false); }
  void abandon(std::string_view /*cause*/) override { abandoned_ = true; }

 private:
  std::vector<Bytes> exchange(std::span<const std::byte> part, bool to_all) const {
    const int length = count_of(part.size());
    std::vector<int> lengths(size_);
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, MPI_COMM_WORLD, &request);
    wait_for(request);

    const bool receives = to_all || rank_ == 0;
    const int total = count_of(std::accumulate(lengths.begin(), lengths.end(), size_t{0}));
    std::vector<int> starts(size_);
    std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
    Bytes joined(receives ? total : 0);
    if (to_all) {
      MPI_Allgatherv(part.data(), length, MPI_BYTE, joined.data(), lengths.data(), starts.data(), MPI_BYTE,
                     MPI_COMM_WORLD);
    } else {
      MPI_Gatherv(part.data(), length, MPI_BYTE, joined.data(), lengths.data(), starts.data(), MPI_BYTE, 0,
                  MPI_COMM_WORLD);
    }
    std::vector<Bytes> parts;
    for (int other = 0; receives && other < size_; ++other) {
      parts.emplace_back(joined.begin() + starts[other], joined.begin() + starts[other] + lengths[other]);
    }
    return parts;
  }

  int rank_ = 0;
  int size_ = 0;
  bool abandoned_ = false;
};

}  // namespace
}  // namespace nibble

extern "C" nibble::Communicator* nibble_open_mpi_communicator() { return new nibble::MpiCommunicator(); }
