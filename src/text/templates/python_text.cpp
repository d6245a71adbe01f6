#include "text/templates/python_text.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace nibble {
namespace {

constexpr int kMaxIndent = 64;

// fmt, like Python, takes the shortest digits and turns to an exponent below 1e-4 and from 1e16.
std::string float_text(double value) {
  std::string text = fmt::format("{}", value);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return text;
}

// Exact for Latin-1 and for the separators, format characters and private use of common text.
bool is_printable(char32_t code) {
  static constexpr std::array<std::pair<char32_t, char32_t>, 10> kHidden = {{{0, 0x1F},
                                                                             {0x7F, 0xA0},
                                                                             {0xAD, 0xAD},
                                                                             {0x1680, 0x1680},
                                                                             {0x2000, 0x200F},
                                                                             {0x2028, 0x202F},
                                                                             {0x205F, 0x206F},
                                                                             {0x3000, 0x3000},
                                                                             {0xE000, 0xF8FF},
                                                                             {0xFEFF, 0xFEFF}}};
  return std::ranges::none_of(kHidden, [&](const auto& range) { return code >= range.first && code <= range.second; });
}

std::string string_repr(std::string_view text) {
  const char quote = contains(text, "'") && !contains(text, "\"") ? '"' : '\'';
  std::string result(1, quote);
  while (!text.empty()) {
    const char32_t code = take_character(text);
    if (const size_t named = std::u32string_view(U"\n\r\t\\").find(code); named != std::u32string_view::npos) {
      result += {'\\', "nrt\\"[named]};
    } else if (code == static_cast<char32_t>(quote)) {
      result += {'\\', quote};
    } else if (is_printable(code)) {
      append_character(code, result);
    } else {
      result += code < 0x100 ? fmt::format("\\x{:02x}", uint32_t{code}) : fmt::format("\\u{:04x}", uint32_t{code});
    }
  }
  return result + quote;
}

class Writer {
 public:
  Writer(const DumpOptions& options, bool as_repr) : options_(options), as_repr_(as_repr) {}

  std::string write(const Json& value) && {
    add(value, 0);
    return std::move(text_);
  }

 private:
  std::string scalar(const Json& value) const {
    if (value.is_number_float()) return float_text(value.get<double>());
    if (as_repr_ && value.is_null()) return "None";
    if (as_repr_ && value.is_boolean()) return value == true ? "True" : "False";
    if (as_repr_ && value.is_string()) return string_repr(value.get_ref<const std::string&>());
    return value.dump(-1, ' ', options_.ensure_ascii, Json::error_handler_t::replace);
  }

  void break_line(int depth) {
    if (!options_.indent) return;
    text_ += '\n';
    for (int i = 0; i < depth; ++i) text_ += *options_.indent;
  }

  void add(const Json& value, int depth) {
    if (!value.is_structured()) {
      text_ += scalar(value);
      return;
    }
    std::vector<Json::const_iterator> items;
    for (auto item = value.begin(); item != value.end(); ++item) items.push_back(item);
    if (options_.sort_keys && value.is_object()) {
      std::sort(items.begin(), items.end(), [](const auto& a, const auto& b) { return a.key() < b.key(); });
    }
    text_ += value.is_object() ? '{' : '[';
    for (size_t i = 0; i < items.size(); ++i) {
      if (i > 0) text_ += options_.item_separator;
      break_line(depth + 1);
      if (value.is_object()) text_ += scalar(items[i].key()) + options_.key_separator;
      add(*items[i], depth + 1);
    }
    if (!items.empty()) break_line(depth);
    text_ += value.is_object() ? '}' : ']';
  }

  const DumpOptions& options_;
  bool as_repr_;
  std::string text_;
};

}  // namespace

DumpOptions read_dump_options(const Json& keywords) {
  DumpOptions options;
  options.ensure_ascii = keywords.value("ensure_ascii", Json()) == true;
  options.sort_keys = keywords.value("sort_keys", Json()) == true;
  if (const Json indent = keywords.value("indent", Json()); !indent.is_null()) {
    options.indent =
        indent.is_string() ? indent.get<std::string>() : std::string(std::clamp(indent.get<int>(), 0, kMaxIndent), ' ');
    options.item_separator.pop_back();
  }
  if (const Json separators = keywords.value("separators", Json()); !separators.is_null()) {
    options.item_separator = separators.at(0);
    options.key_separator = separators.at(1);
  }
  return options;
}

std::string python_dumps(const Json& value, const DumpOptions& options) { return Writer(options, false).write(value); }

std::string python_repr(const Json& value) { return Writer({}, true).write(value); }

std::string python_strftime(const std::string& format, std::time_t time) {
  std::tm local{};
  localtime_r(&time, &local);
  std::array<char, 1024> text{};
  return {text.data(), std::strftime(text.data(), text.size(), format.c_str(), &local)};
}

}  // namespace nibble
