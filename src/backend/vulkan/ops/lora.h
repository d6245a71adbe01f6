#pragma once

#include <map>
#include <span>

#include "backend/vulkan/ops/matmul.h"

namespace nibble::vulkan {

// Records products as Matmul does, and adds to each row what its own LoRA adapter gives. A product is known by the
// sets of its matrices.
class Lora {
 public:
  Lora(Gpu& gpu, const Matmul& matmul) : gpu_(gpu), matmul_(matmul) {}

  void reserve(const AdapterLayout& layout, const Costs& costs, int tokens);
  // After that, for each product. `matrices` has so many for each expert, or for none, and kAbsent for what is absent.
  void add(const MatrixSet& first, std::span<const MatrixRef> matrices, int count);
  void add(const GatedSets& sets, std::span<const Expert> experts);
  void load(int slot, std::span<const std::byte> bytes);

  // Null for a step without adapters.
  void begin_step(Address slot_of_row) { slot_of_row_ = slot_of_row; }
  bool adapts(const MatrixSet& first) const { return slot_of_row_ != 0 && tables_.contains(&first); }

  // The product's rows are those of so many `choices` for each of the step's, from `first_row`.
  void project(Commands& commands, std::span<const MatrixSet> sets, const Product& product, int first_row = 0,
               int choices = 1) const;
  void gate(Commands& commands, const GatedSets& sets, const Product& product, int first_row = 0,
            int choices = 1) const;

 private:
  struct Table {
    Address factors = 0;
    int count = 0;
    int max_rank = 0;
    int max_inputs = 0;
    int max_outputs = 0;
  };

  // Each matrix's results follow those of the one before, or else start every `pitch` columns.
  void add_table(const MatrixSet& first, std::span<const MatrixRef> matrices, int count, int pitch);
  void add_to_output(Commands& commands, const Table& table, const Product& product, int first_row, int choices) const;

  Gpu& gpu_;
  const Matmul& matmul_;
  AdapterLayout layout_;
  std::vector<Place> slots_;
  Address slot_addresses_ = 0;
  Place unactivated_;
  Place lows_;
  std::map<const MatrixSet*, Table> tables_;  // of the products that adapters change
  Address slot_of_row_ = 0;
};

}  // namespace nibble::vulkan
