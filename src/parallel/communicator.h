#pragma once

#include <cstddef>
#include <span>
#include <string_view>
#include <vector>

namespace nibble {

using Bytes = std::vector<std::byte>;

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

  // Says that this rank will make no more calls, and why.
  virtual void abandon(std::string_view /*cause*/) {}
};

}  // namespace nibble
