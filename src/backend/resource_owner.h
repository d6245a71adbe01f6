#pragma once

#include <memory>
#include <vector>

#include "backend/ops.h"

namespace nibble {

// Holds what a backend has made, for as long as the backend lives.
class ResourceOwner {
 public:
  template <class T>
  T* keep(std::unique_ptr<T> resource) {
    T* kept = resource.get();
    resources_.push_back(std::move(resource));
    return kept;
  }

 private:
  std::vector<std::unique_ptr<Resource>> resources_;
};

}  // namespace nibble
