#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace nibble {

using Bytes = std::vector<std::byte>;

// Thrown on the other ranks once one has abandoned its group. It names that rank and the cause.
class RankFailure : public Error {
 public:
  using Error::Error;
};

// Thrown in place of a message that will never come, as mpirun is ending the job.
class RankLost : public Error {
 public:
  using Error::Error;
};

// One rank's view of the ranks that share a model. Every rank makes the same calls in the same order. When a rank
// has failed, the others' calls throw an Error rather than wait.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Leaves the same sums, bit for bit, on every rank.
  virtual void all_reduce(std::span<float> values) = 0;
  // Every rank's part, in rank order. Parts may differ in length.
  virtual std::vector<Bytes> all_gather(std::span<const std::byte> part) = 0;
  // Likewise, but only rank 0 is sure to get them.
  virtual std::vector<Bytes> gather(std::span<const std::byte> part) { return all_gather(part); }

  // These three are between two ranks, whose messages arrive in order. Sending does not wait.
  virtual void send(int to, Bytes message) = 0;
  virtual Bytes receive(int from) = 0;
  // Waits until what was sent needs no more of this rank's attention.
  virtual void flush() = 0;

  // Deals the ranks into groups of so many consecutive ones, and gives this rank's. It must not outlive this one.
  virtual std::unique_ptr<Communicator> split(int group_size) = 0;

  // Says that this rank will make no more calls, in any of its groups. The cause names the rank.
  virtual void abandon(std::string_view /*cause*/) {}
};

}  // namespace nibble
