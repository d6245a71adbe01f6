#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/module_shape.h"
#include "formats/grid.h"
#include "formats/ledger.h"
#include "quant/quant_matrix.h"

namespace nibble {

// The tensors of one matrix. A reader sees an expert of a stack just as it sees a linear layer.
class Module {
 public:
  Module(Ledger& ledger, std::string name, const ModuleShape& shape)
      : ledger_(&ledger), name_(std::move(name)), shape_(shape) {}

  const std::string& name() const { return name_; }
  int64_t rows() const { return shape_.rows; }
  int64_t cols() const { return shape_.cols; }
  ModuleClass kind() const { return shape_.kind; }
  bool stacked() const { return shape_.experts != 0; }
  Ledger& ledger() const { return *ledger_; }

  // Whether it has codes or scales under any producer's name.
  bool exists() const;
  // A suffix also finds other producers' spellings of it.
  const Tensor* find(std::string_view suffix) const;
  std::optional<Grid> take(std::string_view suffix) const;
  // Throws if the tensor that must accompany `beside` is missing.
  Grid need(std::string_view suffix, const Grid& beside) const;

  // Of a list with one number for each matrix that the module fuses, ours. Any other grid stays whole.
  Grid own_part(const Grid& grid) const;

  // A matrix of this size with nothing but its codes.
  QuantMatrix matrix(const Plane& codes) const;
  // Throws unless the grid has this shape, which `layout` needs for this module.
  void expect(const Grid& grid, int64_t rows, int64_t cols, std::string_view layout) const;
  [[noreturn]] void refuse_shape(const Grid& grid, std::string_view layout) const;

 private:
  const Tensor* find_spelled(std::string_view suffix) const;

  Ledger* ledger_;
  std::string name_;
  ModuleShape shape_;
};

}  // namespace nibble
