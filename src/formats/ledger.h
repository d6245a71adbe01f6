#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "checkpoint/tensor_store.h"

namespace nibble {

// A tensor or a module that is needed and not stored. Only once all the rest is bound can it be told why.
class MissingTensor : public Error {
 public:
  MissingTensor(std::string missing, std::string_view needed_by)
      : Error(fmt::format("{} is missing, and {}", missing, needed_by)), name(std::move(missing)) {}
  std::string name;
};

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
