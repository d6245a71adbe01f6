#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

namespace nibble {

// The conversations that previous_response_id can continue, as JSON text. The oldest leave first. For any thread.
class ResponseStore {
 public:
  static constexpr size_t kMaxBytes = size_t{64} << 20;

  void add(const std::string& id, std::string items);
  // Null if it was never stored, or has left.
  std::shared_ptr<const std::string> find(const std::string& id) const;

 private:
  mutable std::mutex mutex_;
  std::unordered_map<std::string, std::shared_ptr<const std::string>> items_;
  std::deque<std::string> ids_;
  size_t bytes_ = 0;
};

}  // namespace nibble
