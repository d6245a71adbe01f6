#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/flags/values.h"

namespace nibble {

// A flag that is `repeated` has one value each time that it is given.
enum class Arity : uint8_t { none, optional, one, repeated, many };

// The group of the flags that all of a server's models share.
inline constexpr const char* kServerGroup = "Server";

struct Flag {
  using Values = std::vector<std::string>;

  std::string name;  // with its dashes
  Arity arity = Arity::one;
  std::string kind;  // stands for the value in the help
  std::string help;  // a flag without any is not listed
  std::function<void(const Values&)> take;
  std::string group;
};

struct Positional {
  std::string name;
  std::string help;
  std::function<void(const std::string&)> take;
  bool required = false;
  bool repeats = false;
};

// All that one command accepts. The parser and the help both work from it.
class Flags {
 public:
  using Values = Flag::Values;

  const std::vector<Flag>& all() const { return flags_; }
  const std::vector<Positional>& positionals() const { return positionals_; }

  const Flag* find(std::string_view name) const {
    const auto found = std::ranges::find(flags_, name, &Flag::name);
    return found == flags_.end() ? nullptr : &*found;
  }

  // A list takes all that remain.
  template <class Field>
  void positional(const std::string& name, const std::string& help, Field& field, bool required = false) {
    constexpr bool kList = std::is_same_v<Field, Values>;
    const auto take = [&field](const std::string& text) {
      if constexpr (kList) {
        field.push_back(text);
      } else {
        field = text;
      }
    };
    positionals_.push_back({name, help, take, required, kList});
  }

  // The help lists the flags that follow under this title.
  void group(std::string title) { group_ = std::move(title); }

  void list(const std::string& name, Arity arity, const std::string& kind, const std::string& help,
            const std::function<void(const Values&)>& take) {
    flags_.push_back({name, arity, kind, help, take, group_});
  }

  void value(const std::string& name, const std::string& kind, const std::string& help,
             const std::function<void(const std::string&)>& take) {
    list(name, Arity::one, kind, help, [take](const Values& values) { take(values.back()); });
  }

  void text(const std::string& name, const std::string& kind, const std::string& help, std::string& field) {
    value(name, kind, help, [&field](const std::string& text) { field = text; });
  }

  void texts(const std::string& name, const std::string& kind, const std::string& help, Values& field) {
    list(name, Arity::many, kind + "...", help,
         [name, &field](const Values& values) { field = parse_list_flag(name, values); });
  }

  void json(const std::string& name, const std::string& help, Config& field) {
    value(name, "JSON", help, [name, &field](const std::string& text) { field = parse_json_flag(name, text); });
  }

  template <class Field>
  void size(const std::string& name, const std::string& help, Field& field, int64_t most) {
    value(name, "N", help,
          [name, &field, most](const std::string& text) { field = static_cast<Field>(parse_size(name, text, most)); });
  }

  template <class Number, class Field>
  void number(const std::string& name, const std::string& help, Field& field, Number least, Number most) {
    value(name, "N", help, [=, &field](const std::string& text) { field = parse_number(name, text, least, most); });
  }

  void counts(const std::string& name, const std::string& help, std::vector<int>& field) {
    list(name, Arity::many, "N,...", help,
         [name, &field](const Values& values) { field = parse_counts(name, values); });
  }

  // Both --name and --no-name.
  void toggle(const std::string& name, const std::string& help, const std::function<void(bool)>& take) {
    list(name, Arity::none, "", help, [take](const Values&) { take(true); });
    list("--no-" + name.substr(2), Arity::none, "", "", [take](const Values&) { take(false); });
  }

  void enables(const std::string& name, const std::string& help, bool& field) {
    toggle(name, help, [&field](bool on) { field = on; });
  }

  void disables(const std::string& name, const std::string& help, bool& field) {
    toggle(name, help, [&field](bool on) { field = !on; });
  }

  // The help leaves these out. They are still accepted, as one config file may serve several commands.
  void hide(const std::function<bool(const Flag&)>& is_idle) {
    for (Flag& flag : flags_) {
      if (is_idle(flag)) flag.help.clear();
    }
  }

  void reword(std::string_view name, const std::string& help) {
    for (Flag& flag : flags_) {
      if (flag.name == name) flag.help = help;
    }
  }

 private:
  std::vector<Flag> flags_;
  std::vector<Positional> positionals_;
  std::string group_;
};

}  // namespace nibble
