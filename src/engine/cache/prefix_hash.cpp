#include "engine/cache/prefix_hash.h"

#include <openssl/evp.h>
#include <openssl/rand.h>

#include "base/error.h"

namespace nibble {

PrefixHasher::PrefixHasher() : context_(nullptr, EVP_MAC_CTX_free) {
  const std::unique_ptr<EVP_MAC, decltype(&EVP_MAC_free)> siphash(EVP_MAC_fetch(nullptr, "SIPHASH", nullptr),
                                                                  EVP_MAC_free);
  if (siphash) context_.reset(EVP_MAC_CTX_new(siphash.get()));
  if (!context_ || RAND_bytes(secret_.data(), static_cast<int>(secret_.size())) != 1) {
    fail(
        "OpenSSL offers no SipHash or no random bytes, and the prefix cache needs both. Use "
        "--no-enable-prefix-caching");
  }
}

PrefixKey PrefixHasher::extend(const PrefixKey& prefix, std::span<const std::byte> more) {
  EVP_MAC_CTX* context = context_.get();
  PrefixKey key;
  size_t written = 0;
  if (EVP_MAC_init(context, secret_.data(), secret_.size(), nullptr) != 1 ||
      EVP_MAC_update(context, reinterpret_cast<const unsigned char*>(prefix.data()), sizeof(prefix)) != 1 ||
      EVP_MAC_update(context, reinterpret_cast<const unsigned char*>(more.data()), more.size()) != 1 ||
      EVP_MAC_final(context, reinterpret_cast<unsigned char*>(key.data()), &written, sizeof(key)) != 1) {
    fail("OpenSSL failed to hash a prefix");
  }
  return key;
}

}  // namespace nibble
