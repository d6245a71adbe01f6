#pragma once

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "base/function_ref.h"
#include "base/requests/memory_budget.h"

namespace nibble {

// Writes JSON straight to text. Building a document first would allocate for every value of every token's event.
class JsonWriter {
 public:
  // Writes the members of an object, or the items of a list.
  using Contents = FunctionRef<void()>;

  // Bytes that are not UTF-8 become U+FFFD.
  void value(std::string_view text);
  void value(const char* text) { value(std::string_view(text)); }
  void value(std::nullptr_t) { item("null"); }
  void value(std::integral auto number) { item(std::to_string(number)); }
  void value(double number);
  void value(float number);  // in the fewest digits that tell it from other floats
  void value(std::span<const int32_t> numbers);
  void object(Contents members) { enclose("{", members, "}"); }
  void list(Contents items) { enclose("[", items, "]"); }

  JsonWriter& key(std::string_view name);
  void field(std::string_view name, const auto& content) { key(name).value(content); }
  void field_or_null(std::string_view name, const auto& content, bool present) {
    present ? field(name, content) : field(name, nullptr);
  }

  // An object as a server-sent event.
  void event(Contents members);

  std::string take() { return text_.take(); }

 private:
  void item(std::string_view text);
  void real(std::floating_point auto number);
  void enclose(std::string_view open, Contents contents, std::string_view close);

  LeasedText text_;
  bool needs_comma_ = false;
};

}  // namespace nibble
