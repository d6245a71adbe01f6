// Arbitrary bytes as a safetensors file, as its header, as a shard index and as a config.
#include <cstdint>
#include <cstring>

#include "base/findings.h"
#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"

namespace {

void read_every_tensor(std::span<const std::byte> content) {
  for (const nibble::Tensor& tensor : nibble::parse_safetensors(content, "file")) tensor.floats();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  constexpr size_t kValueBytes = 4096;
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  std::vector<std::byte> file(sizeof(uint64_t) + size + kValueBytes);
  const uint64_t length = size;
  std::memcpy(file.data(), &length, sizeof(length));
  std::memcpy(file.data() + sizeof(length), data, size);

  nibble::Findings findings;
  findings.attempt([&] { read_every_tensor(std::as_bytes(std::span(text))); });
  findings.attempt([&] { read_every_tensor(file); });
  findings.attempt([&] { nibble::parse_shard_index(text, "index"); });
  findings.attempt([&] { nibble::Config::parse(text, "config").json(); });
  return 0;
}
