#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "plan/adapters/lora_binding.h"

namespace nibble {

// What a PEFT folder holds.
struct AdapterFiles {
  std::string config;
  std::span<const std::byte> weights;
  std::shared_ptr<const void> lifetime;  // of those

  static AdapterFiles map(const std::filesystem::path& folder);
  static AdapterFiles of(std::string config, std::vector<std::byte> weights);
};

// A LoRA adapter, bound to the matrices of its base.
class Adapter {
 public:
  // Reads only headers. `prefix` is what precedes the layers in the base's names.
  Adapter(std::string name, AdapterFiles files, const ModelSpec& base, std::string_view prefix, Findings& findings);
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;

  // Copies the values and checks them. A trainer may then write over the files.
  void read_values(Findings& findings);

  const std::string& name() const { return name_; }
  // New at each load, and never 0. The prefix cache is keyed by it.
  uint64_t id() const { return id_; }
  const AdapterFiles& files() const { return files_; }

  // Null if it leaves that matrix as it is.
  const LoraPair* pair(MatrixId id, int expert) const;
  // The highest among the matrix's experts, or in all the adapter.
  int rank(MatrixId id) const;
  int rank() const;
  int64_t matrices() const;

 private:
  std::string name_;
  uint64_t id_;
  AdapterFiles files_;
  std::vector<Tensor> tensors_;
  LoraBinding pairs_;
};

}  // namespace nibble
