#pragma once

#include <string_view>
#include <vector>

#include "checkpoint/tensor_store.h"

namespace nibble {

// Keeps count of the tensors that were used, so that none is dropped unnoticed.
class Ledger {
 public:
  explicit Ledger(const TensorStore& store) : store_(&store), used_(store.tensors().size()) {}

  const TensorStore& store() const { return *store_; }
  bool used(const Tensor& tensor) const { return used_[index(tensor)]; }

  // Null if there is none of that name.
  const Tensor* take(std::string_view name) {
    const Tensor* tensor = store_->find(name);
    if (tensor != nullptr) used_[index(*tensor)] = true;
    return tensor;
  }

 private:
  size_t index(const Tensor& tensor) const { return static_cast<size_t>(&tensor - store_->tensors().data()); }

  const TensorStore* store_;
  std::vector<bool> used_;
};

}  // namespace nibble
