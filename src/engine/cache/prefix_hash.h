#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

struct evp_mac_ctx_st;

namespace nibble {

// Stands for all that shaped a page: the salt, and every token up to its end.
using PrefixKey = std::array<uint64_t, 2>;

// SipHash with a random secret, so that no client can make two prefixes collide.
class PrefixHasher {
 public:
  PrefixHasher();

  PrefixKey extend(const PrefixKey& prefix, std::span<const std::byte> more);

 private:
  std::unique_ptr<evp_mac_ctx_st, void (*)(evp_mac_ctx_st*)> context_;
  std::array<unsigned char, 16> secret_{};
};

}  // namespace nibble
