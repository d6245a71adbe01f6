#pragma once

#include <algorithm>
#include <tuple>
#include <type_traits>

#include "base/numbers.h"
#include "parallel/communicator.h"

// How a Step or a Sampling goes to the other ranks: the bytes of all that its fields() names, each list after its
// length.
namespace nibble {

// A message's last byte says what it is. One that is empty dismisses a rank.
enum class MessageKind : uint8_t { step, sampling, adapter };

inline Bytes marked(Bytes message, MessageKind kind) {
  message.push_back(static_cast<std::byte>(kind));
  return message;
}

inline MessageKind kind_of(const Bytes& message) { return static_cast<MessageKind>(message.back()); }

template <class Message>
Bytes serialize(const Message& message) {
  Bytes bytes;
  const auto put = [&]<class Item>(std::span<const Item> items) {
    static_assert(std::is_trivially_copyable_v<Item>);
    bytes.insert(bytes.end(), std::as_bytes(items).begin(), std::as_bytes(items).end());
  };
  const auto append = [&]<class Field>(const Field& field) {
    if constexpr (std::is_scalar_v<Field>) {
      put(std::span(&field, 1));
    } else {
      const size_t size = field.size();
      put(std::span(&size, 1));
      put(std::span(field));
    }
  };
  std::apply([&](const auto&... lists) { (append(lists), ...); }, Message::fields(message));
  return bytes;
}

template <class Message>
Message deserialize(const Bytes& bytes) {
  Message message;
  const std::byte* next = bytes.data();
  const auto fill = [&](std::span<std::byte> items) {
    std::copy_n(next, items.size(), items.begin());
    next += items.size();
  };
  const auto take = [&]<class Field>(Field& field) {
    if constexpr (std::is_scalar_v<Field>) {
      fill(std::as_writable_bytes(std::span(&field, 1)));
    } else {
      field.resize(load_unaligned<size_t>(next));
      next += sizeof(size_t);
      fill(std::as_writable_bytes(std::span(field)));
    }
  };
  std::apply([&](auto&... lists) { (take(lists), ...); }, Message::fields(message));
  return message;
}

}  // namespace nibble
