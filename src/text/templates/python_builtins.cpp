#include "text/templates/python_builtins.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "text/templates/python_text.h"

namespace nibble {
namespace {

// Python counts characters, not bytes.
using Text = std::u32string;
constexpr size_t kNowhere = Text::npos;

constexpr std::u32string_view kLineEnds = U"\n\r\v\f\x1C\x1D\x1E\x85\u2028\u2029";
constexpr std::u32string_view kSpaces =
    U" \t\n\r\v\f\x1C\x1D\x1E\x1F\x85\xA0\u1680\u2000\u2001\u2002\u2003\u2004\u2005\u2006\u2007\u2008\u2009\u200A"
    U"\u2028\u2029\u202F\u205F\u3000";

std::string str(const Json& value) { return value.is_string() ? value.get<std::string>() : python_repr(value); }

Text wide(const Json& value) {
  const std::string bytes = str(value);
  Text text;
  text.reserve(bytes.size());
  for (std::string_view rest = bytes; !rest.empty();) text += take_character(rest);
  return text;
}

std::string narrow(std::u32string_view text) {
  std::string bytes;
  for (const char32_t code : text) append_character(code, bytes);
  return bytes;
}

struct Call {
  const Json& positional;
  const Json& keywords;

  const Json& subject() const { return positional.at(0); }
  Text text() const { return wide(subject()); }
  // Counting from 1, after the subject.
  Json get(size_t position, const char* name, const Json& fallback = {}) const {
    return position < positional.size() ? positional[position] : keywords.value(name, fallback);
  }
  bool flag(size_t position, const char* name) const {
    const Json value = get(position, name);
    return value.is_boolean() ? value.get<bool>() : !value.is_null() && value != 0;
  }
};

enum class Side : uint8_t { left, right, both };

Json strip(const Call& call, Side side) {
  const Json given = call.get(1, "chars");
  const Text chars = given.is_null() ? Text(kSpaces) : wide(given);
  Text text = call.text();
  if (side != Side::left) text.erase(text.find_last_not_of(chars) + 1);
  if (side != Side::right) text.erase(0, text.find_first_not_of(chars));
  return narrow(text);
}

// From the right it splits the mirror image.
Json split_text(const Call& call, Side from) {
  const auto oriented = [from](Text text) { return from == Side::left ? text : Text(text.rbegin(), text.rend()); };
  const Text text = oriented(call.text());
  const Json given = call.get(1, "sep");
  const Text separator = given.is_null() ? Text() : oriented(wide(given));
  if (!given.is_null() && separator.empty()) fail("the separator is empty");
  const auto skip = [&](size_t at) { return given.is_null() ? text.find_first_not_of(kSpaces, at) : at; };

  Json::array_t pieces;
  int64_t cuts = call.get(2, "maxsplit", -1);
  for (size_t at = skip(0); at != kNowhere; --cuts) {
    size_t end = given.is_null() ? text.find_first_of(kSpaces, at) : text.find(separator, at);
    if (cuts == 0) end = kNowhere;
    pieces.emplace_back(narrow(oriented(text.substr(at, end - at))));
    at = end == kNowhere ? end : skip(end + separator.size());
  }
  if (from == Side::right) std::ranges::reverse(pieces);
  return pieces;
}

std::vector<std::string> split_lines(const Text& text, bool keep_ends) {
  std::vector<std::string> lines;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::min(text.find_first_of(kLineEnds, at), text.size());
    const size_t next = end + (text.compare(end, 2, U"\r\n") == 0 ? 2 : 1);
    lines.push_back(narrow(text.substr(at, (keep_ends ? next : end) - at)));
    at = next;
  }
  return lines;
}

Json partition(const Call& call, Side from) {
  const std::string text = call.subject();
  const std::string separator = call.get(1, "sep");
  const size_t at = from == Side::left ? text.find(separator) : text.rfind(separator);
  if (at == kNowhere) return from == Side::left ? Json::array({text, "", ""}) : Json::array({"", "", text});
  return Json::array({text.substr(0, at), separator, text.substr(at + separator.size())});
}

// The part of the subject between the arguments `start` and `end`, and where it begins.
std::pair<Text, int64_t> search_range(const Call& call) {
  const Text text = call.text();
  const int64_t size = std::ssize(text);
  const auto bound = [&](const Json& given, int64_t fallback) {
    const int64_t at = given.is_null() ? fallback : given.get<int64_t>();
    return std::clamp<int64_t>(at < 0 ? at + size : at, 0, size);
  };
  const int64_t start = bound(call.get(2, "start"), 0);
  return {text.substr(start, std::max(bound(call.get(3, "end"), size), start) - start), start};
}

int64_t find_text(const Call& call, Side from) {
  const auto [text, start] = search_range(call);
  const Text wanted = wide(call.get(1, "sub"));
  const size_t at = from == Side::left ? text.find(wanted) : text.rfind(wanted);
  return at == kNowhere ? -1 : start + static_cast<int64_t>(at);
}

Json index_of_text(const Call& call, Side from) {
  const int64_t at = find_text(call, from);
  if (at < 0) fail("substring not found");
  return at;
}

Json count_text(const Call& call) {
  const Text text = search_range(call).first;
  const Text wanted = wide(call.get(1, "sub"));
  const size_t step = std::max<size_t>(wanted.size(), 1);
  int64_t count = 0;
  for (size_t at = text.find(wanted); at != kNowhere; at = text.find(wanted, at + step)) ++count;
  return count;
}

Json has_affix(const Call& call, Side side) {
  const Text text = search_range(call).first;
  const Json affixes = call.get(1, "prefix");
  return std::any_of(affixes.begin(), affixes.end(), [&](const Json& affix) {
    return side == Side::left ? text.starts_with(wide(affix)) : text.ends_with(wide(affix));
  });
}

Json remove_affix(const Call& call, Side side) {
  std::string text = call.subject();
  const std::string affix = call.get(1, "prefix");
  if (side == Side::left && text.starts_with(affix)) text.erase(0, affix.size());
  if (side == Side::right && text.ends_with(affix)) text.erase(text.size() - affix.size());
  return text;
}

Json replace_text(const Call& call) {
  const Text text = call.text();
  const Text from = wide(call.get(1, "old"));
  const Text to = wide(call.get(2, "new"));
  const Json count = call.get(3, "count");
  Text result;
  size_t copied = 0;
  int64_t left = count.is_null() ? -1 : count.get<int64_t>();
  for (size_t at = text.find(from); at != kNowhere && left != 0; --left) {
    result.append(text, copied, at - copied).append(to);
    copied = at + from.size();
    at = text.find(from, from.empty() ? at + 1 : copied);
  }
  return narrow(result.append(text, copied));
}

Json pad(const Call& call, Side side) {
  const Text text = call.text();
  const int64_t width = call.get(1, "width", 80);
  const char32_t fill = wide(call.get(2, "fillchar", " ")).at(0);
  const int64_t room = std::max<int64_t>(width - std::ssize(text), 0);
  int64_t left = side == Side::left ? room : 0;
  if (side == Side::both) left = (room / 2) + (room & width & 1);
  return narrow(Text(left, fill) + text + Text(room - left, fill));
}

Json zero_fill(const Call& call) {
  Text text = call.text();
  const int64_t room = std::max<int64_t>(call.get(1, "width").get<int64_t>() - std::ssize(text), 0);
  return narrow(text.insert(text.starts_with('-') || text.starts_with('+') ? 1 : 0, room, '0'));
}

Json indent(const Call& call) {
  const Json width = call.get(1, "width", 4);
  const std::string margin = width.is_string() ? str(width) : std::string(std::max(width.get<int>(), 0), ' ');
  std::string result;
  bool first = true;
  for (const std::string& line : split_lines(call.text() + U"\n", false)) {
    const bool indented = first ? call.flag(2, "first") : !line.empty() || call.flag(3, "blank");
    result.append(first ? "" : "\n").append(indented ? margin : "").append(line);
    first = false;
  }
  return result;
}

Json truncate_text(const Call& call) {
  Text text = call.text();
  const int64_t length = call.get(1, "length", 255);
  const Text end = wide(call.get(3, "end", "..."));
  if (std::ssize(text) <= length + call.get(4, "leeway", 5).get<int64_t>()) return call.subject();
  text.resize(std::max<int64_t>(length - std::ssize(end), 0));
  return narrow((call.flag(2, "killwords") ? text : text.substr(0, text.rfind(' '))) + end);
}

Json escape(const Call& call) {
  std::string text = replace_all(str(call.subject()), "&", "&amp;");
  for (const auto& [from, to] : {std::pair{"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}) {
    text = replace_all(text, from, to);
  }
  return text;
}

// What a loop over the value would visit.
Json items_of(const Json& value) {
  Json items = Json::array();
  if (value.is_string()) {
    for (const char32_t code : wide(value)) items.push_back(narrow({&code, 1}));
  } else if (value.is_structured() || value.is_null()) {
    for (const auto& [key, item] : value.items()) items.push_back(value.is_object() ? Json(key) : item);
  } else {
    fail("{} is not iterable", python_repr(value));
  }
  return items;
}

// By a path such as "function.name". What is missing prints as nothing.
Json attribute_of(const Json& item, const Json& path) {
  if (path.is_null()) return item;
  const Json::json_pointer pointer("/" + replace_all(str(path), ".", "/"));
  return item.contains(pointer) ? item[pointer] : Json("");
}

Json join(const Json& items, const Json& separator, const Json& attribute) {
  std::string text;
  bool first = true;
  for (const Json& item : items_of(items)) {
    text.append(first ? "" : str(separator)).append(str(attribute_of(item, attribute)));
    first = false;
  }
  return text;
}

Json sum(const Call& call) {
  Json total = call.get(2, "start", 0);
  for (const Json& item : items_of(call.subject())) {
    const Json term = attribute_of(item, call.get(1, "attribute"));
    if (total.is_array()) {
      total.insert(total.end(), term.begin(), term.end());
    } else if (total.is_number_float() || term.is_number_float()) {
      total = total.get<double>() + term.get<double>();
    } else {
      total = total.get<uint64_t>() + (term.is_boolean() ? uint64_t{term == true} : term.get<uint64_t>());
      total = total.get<int64_t>();
    }
  }
  return total;
}

Json extreme(const Call& call, Side end) {
  const auto key = [&](const Json& item) {
    const Json value = attribute_of(item, call.get(2, "attribute"));
    return value.is_string() && !call.flag(1, "case_sensitive") ? Json(lower_case(str(value))) : value;
  };
  const Json items = items_of(call.subject());
  const auto found = std::min_element(items.begin(), items.end(), [&](const Json& a, const Json& b) {
    return end == Side::left ? key(a) < key(b) : key(b) < key(a);
  });
  return found == items.end() ? Json("") : *found;
}

template <class Number, class... Base>
std::optional<Number> parse_number(const Json& value, Base... base) {
  const std::string text = replace_all(trim(str(value)), "_", "");
  Number number{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, number, base...);
  return result.ec == std::errc() && result.ptr == end ? std::optional(number) : std::nullopt;
}

Json to_float(const Call& call) {
  if (call.subject().is_boolean()) return call.subject() == true ? 1.0 : 0.0;
  const std::optional<double> number = parse_number<double>(call.subject());
  return number ? Json(*number) : call.get(1, "default", 0.0);
}

Json to_integer(const Call& call) {
  const Json& value = call.subject();
  if (value.is_number_integer()) return value;
  if (value.is_boolean()) return value == true ? 1 : 0;
  const int base = std::clamp(call.get(2, "base", 10).get<int>(), 2, 36);
  if (const std::optional<int64_t> number = parse_number<int64_t>(value, base)) return *number;
  const std::optional<double> number = parse_number<double>(value);
  return number && std::abs(*number) < 0x1p63 ? Json(static_cast<int64_t>(*number)) : call.get(1, "default", 0);
}

Json round_number(const Call& call) {
  const int digits = call.get(1, "precision", 0);
  const Json method = call.get(2, "method", "common");
  const double value = call.subject();
  const double scale = std::pow(10.0, digits);
  if (method != "common") return (method == "ceil" ? std::ceil(value * scale) : std::floor(value * scale)) / scale;
  // Printing rounds the exact value, and a tie to the even digit.
  const double rounded = digits < 0 ? std::nearbyint(value * scale) * std::pow(10.0, -digits)
                                    : std::stod(fmt::format("{:.{}f}", value, digits));
  return call.subject().is_number_float() ? Json(rounded) : Json(std::llround(rounded));
}

// The result has the sign of the divisor.
Json modulo(const Call& call) {
  const long double divisor = call.get(1, "divisor");
  if (divisor == 0) fail("division by zero");
  long double rest = std::fmod(call.subject().get<long double>(), divisor);
  if (rest != 0 && (rest < 0) != (divisor < 0)) rest += divisor;
  const bool whole = call.subject().is_number_integer() && call.get(1, "divisor").is_number_integer();
  return whole ? Json(std::llround(rest)) : Json(static_cast<double>(rest));
}

Json tojson(const Call& call) {
  return python_dumps(call.subject(), read_dump_options({{"ensure_ascii", call.flag(1, "ensure_ascii")},
                                                         {"indent", call.get(2, "indent")},
                                                         {"separators", call.get(3, "separators")},
                                                         {"sort_keys", call.flag(4, "sort_keys")}}));
}

using Builtin = Json (*)(const Call&);

template <auto Function, Side Where>
Json on(const Call& call) {
  return Function(call, Where);
}

const std::map<std::string_view, Builtin>& builtins() {
  static const std::map<std::string_view, Builtin> kBuiltins = {
      {".center", on<pad, Side::both>},
      {".count", count_text},
      {".endswith", on<has_affix, Side::right>},
      {".find", on<find_text, Side::left>},
      {".index", on<index_of_text, Side::left>},
      {".join", [](const Call& call) { return join(call.get(1, "iterable"), call.subject(), {}); }},
      {".ljust", on<pad, Side::right>},
      {".lstrip", on<strip, Side::left>},
      {".partition", on<partition, Side::left>},
      {".removeprefix", on<remove_affix, Side::left>},
      {".removesuffix", on<remove_affix, Side::right>},
      {".replace", replace_text},
      {".rfind", on<find_text, Side::right>},
      {".rindex", on<index_of_text, Side::right>},
      {".rjust", on<pad, Side::left>},
      {".rpartition", on<partition, Side::right>},
      {".rsplit", on<split_text, Side::right>},
      {".rstrip", on<strip, Side::right>},
      {".split", on<split_text, Side::left>},
      {".splitlines", [](const Call& call) { return Json(split_lines(call.text(), call.flag(1, "keepends"))); }},
      {".startswith", on<has_affix, Side::left>},
      {".strip", on<strip, Side::both>},
      {".zfill", zero_fill},
      {"center", on<pad, Side::both>},
      {"e", escape},
      {"escape", escape},
      {"float", to_float},
      {"indent", indent},
      {"int", to_integer},
      {"join", [](const Call& call) { return join(call.subject(), call.get(1, "d", ""), call.get(2, "attribute")); }},
      {"max", on<extreme, Side::right>},
      {"min", on<extreme, Side::left>},
      {"modulo", modulo},
      {"replace", replace_text},
      {"round", round_number},
      {"strftime_now", [](const Call& call) { return Json(python_strftime(call.subject(), std::time(nullptr))); }},
      {"string", [](const Call& call) { return Json(str(call.subject())); }},
      {"sum", sum},
      {"tojson", tojson},
      {"trim", on<strip, Side::both>},
      {"truncate", truncate_text}};
  return kBuiltins;
}

}  // namespace

Json builtin_names() {
  Json names = Json::array();
  for (const auto& [name, builtin] : builtins()) names.push_back(name);
  return names;
}

Json call_builtin(std::string_view name, const Json& positional, const Json& keywords) {
  return builtins().at(name)({positional, keywords});
}

}  // namespace nibble
