#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

#include "engine/cache/page_pool.h"
#include "engine/request.h"

namespace nibble {

struct Replica {
  Generator* generator = nullptr;
  int64_t cached_tokens = 0;  // that its prefix cache can hold
};

// Data parallelism: several engines of one model, as one. A request goes to the replica that was sent its prefix,
// unless that is overloaded, and otherwise to the least loaded. If one fails, its requests end and the others go on.
class Replicas final : public Generator {
 public:
  // The generators must outlive it.
  explicit Replicas(const std::vector<Replica>& replicas);

  int max_context() const override;
  int vocab_size() const override { return members_.front().generator->vocab_size(); }
  bool healthy() const override { return !failure(); }
  EngineStats stats() const override;
  bool schedules_by_priority() const override { return members_.front().generator->schedules_by_priority(); }
  std::optional<EngineFailure> failure() const override;
  std::vector<const Generator*> replicas() const override;
  size_t replica_of(RequestId id) const override { return id % members_.size(); }

  RequestId submit(Request request, Listener listener) override;
  void cancel(RequestId id) override { members_[replica_of(id)].generator->cancel(id / members_.size()); }
  void cancel_choice(RequestId id, int choice) override {
    members_[replica_of(id)].generator->cancel_choice(id / members_.size(), choice);
  }

 private:
  struct Member {
    Generator* generator = nullptr;
    // What its cache is likely to hold, in blocks of tokens. Unlike the cache, it knows of prompts that still wait.
    PagePool blocks;
    uint64_t last_turn = 0;
  };

  std::vector<PageKey> blocks_of(const Request& request);
  size_t choose(const std::vector<PageKey>& blocks) const;

  std::mutex mutex_;
  std::vector<Member> members_;
  std::optional<PrefixHasher> hasher_;  // none without prefix caching
  uint64_t turns_ = 0;
};

}  // namespace nibble
