#pragma once

#include <algorithm>
#include <tuple>
#include <type_traits>

#include "base/numbers.h"
#include "parallel/communicator.h"

// How a Step or a Sampling goes to the other ranks: each list that its fields() names, as a length and then the bytes.
namespace nibble {

template <class Message>
Bytes serialize(const Message& message) {
  Bytes bytes;
  const auto append = [&]<class Item>(const std::vector<Item>& list) {
    static_assert(std::is_trivially_copyable_v<Item>);
    const size_t size = list.size();
    for (const auto part : {std::as_bytes(std::span(&size, 1)), std::as_bytes(std::span(list))}) {
      bytes.insert(bytes.end(), part.begin(), part.end());
    }
  };
  std::apply([&](const auto&... lists) { (append(lists), ...); }, Message::fields(message));
  return bytes;
}

template <class Message>
Message deserialize(const Bytes& bytes) {
  Message message;
  const std::byte* next = bytes.data();
  const auto take = [&](auto& list) {
    list.resize(load_unaligned<size_t>(next));
    const std::span<std::byte> items = std::as_writable_bytes(std::span(list));
    next += sizeof(size_t);
    std::copy_n(next, items.size(), items.begin());
    next += items.size();
  };
  std::apply([&](auto&... lists) { (take(lists), ...); }, Message::fields(message));
  return message;
}

}  // namespace nibble
