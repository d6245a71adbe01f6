#pragma once

#include <CLI/CLI.hpp>
#include <functional>
#include <string>
#include <vector>

#include "cli/flags/spelling.h"
#include "cli/flags/values.h"

namespace nibble {

// Declares one command's flags, to CLI11 and to the table that spelling works from.
class Flags {
 public:
  using Values = std::vector<std::string>;

  explicit Flags(CLI::App& command) : command_(command) {}

  const FlagTable& table() const { return table_; }
  void group(std::string title) { group_ = std::move(title); }  // an empty one is hidden

  void list(const std::string& name, Arity arity, const std::string& kind, const std::string& help,
            const std::function<void(const Values&)>& take) {
    table_[name] = arity;
    const auto callback = [take](const Values& values) {
      take(values);
      return true;
    };
    command_.add_option(name, callback, help)
        ->type_name(kind)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)
        ->group(group_);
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
    for (const bool on : {true, false}) {
      const std::string spelled = on ? name : "--no-" + name.substr(2);
      table_[spelled] = Arity::none;
      command_.add_flag_callback(spelled, [take, on] { take(on); }, help)->group(on ? group_ : "");
    }
  }

  void enables(const std::string& name, const std::string& help, bool& field) {
    toggle(name, help, [&field](bool on) { field = on; });
  }

  void disables(const std::string& name, const std::string& help, bool& field) {
    toggle(name, help, [&field](bool on) { field = !on; });
  }

 private:
  CLI::App& command_;
  FlagTable table_ = {{"--help", Arity::none}, {"--model", Arity::one}};
  std::string group_;
};

}  // namespace nibble
