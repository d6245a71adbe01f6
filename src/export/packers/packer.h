#pragma once

#include <memory>
#include <string>
#include <vector>

#include "export/checkpoint_writer.h"
#include "export/coded_matrix.h"

namespace nibble {

// Writes quantized modules in one format.
class Packer {
 public:
  virtual ~Packer() = default;

  // For every module before any is written, without its codes. Throws an Error that says what the format lacks.
  virtual void survey(const StoredModule& module, const CodedMatrix& matrix) = 0;
  virtual void write(const StoredModule& module, CodedMatrix matrix, CheckpointWriter& writer) = 0;
  // The quantization_config, once all are written. `unquantized` names the linear modules that are.
  virtual Json config(const std::vector<std::string>& unquantized, bool has_towers) const = 0;
};

std::unique_ptr<Packer> make_compressed_tensors_packer();
std::unique_ptr<Packer> make_gptq_packer();
std::unique_ptr<Packer> make_awq_packer();

// [rows, cols] words. field(row, col, place) gives each one's fields, from its lowest bits up.
template <class Word, class Field>
std::vector<Word> pack_words(int64_t rows, int64_t cols, int bits, const Field& field) {
  std::vector<Word> words(rows * cols);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      for (int place = 0; place * bits < 8 * int{sizeof(Word)}; ++place) {
        words[row * cols + col] |= static_cast<Word>(field(row, col, place)) << (place * bits);
      }
    }
  }
  return words;
}

}  // namespace nibble
