#include "formats/name_rules.h"

#include <cctype>

#include "base/error.h"
#include "base/stopwatch.h"

namespace nibble {
namespace {

std::string to_regex(std::string_view text, bool wildcards) {
  std::string expression;
  for (size_t i = 0; i < text.size(); ++i) {
    const size_t set_end = wildcards && text[i] == '[' ? text.find(']', i + 2) : std::string_view::npos;
    if (set_end != std::string_view::npos) {
      const bool negated = text[i + 1] == '!';
      expression.append(negated ? "[^" : "[").append(text.substr(i, set_end + 1 - i).substr(negated ? 2 : 1));
      i = set_end;
    } else if (wildcards && (text[i] == '*' || text[i] == '?')) {
      expression += text[i] == '*' ? ".*" : ".";
    } else {
      if (std::ispunct(static_cast<unsigned char>(text[i])) != 0) expression += '\\';
      expression += text[i];
    }
  }
  return expression;
}

}  // namespace

void NameRules::add_name(std::string name, int value) { names_.try_emplace(std::move(name), value); }

void NameRules::add_regex(std::string expression, int value) {
  patterns_.emplace_back(Pattern(std::move(expression)), value);
}

void NameRules::add_glob(std::string_view glob, int value) {
  if (glob.starts_with("re:")) {
    add_regex(std::string(glob.substr(3)), value);
  } else if (glob.find_first_of("*?[") == std::string_view::npos) {
    add_name(std::string(glob), value);
  } else {
    add_regex(to_regex(glob, true) + "$", value);
  }
}

void NameRules::add_substring(std::string_view part, int value) {
  // Lists of full names run to tens of thousands, which only a hash table can bear.
  constexpr size_t kMaxPatterns = 256;
  if (patterns_.size() < kMaxPatterns) {
    add_regex(".*" + to_regex(part, true), value);
  } else {
    add_name(std::string(part), value);
  }
}

std::optional<int> NameRules::find(const std::string& name) const {
  if (const auto found = names_.find(name); found != names_.end()) return found->second;
  if (patterns_.empty()) return std::nullopt;
  if (!failure_.empty()) throw Error(failure_);
  const Stopwatch stopwatch;
  std::optional<int> result;
  try {
    for (size_t i = 0; i < patterns_.size() && !result; ++i) {
      if (patterns_[i].first.matches(name)) result = patterns_[i].second;
      if (i % 16 == 0 && seconds_spent_ + stopwatch.seconds() > kMaxSeconds) {
        fail("its regular expressions take more than {} seconds to match", kMaxSeconds);
      }
    }
  } catch (const Error& error) {
    failure_ =
        fmt::format("the quantization config (config.json or its side file) must be simplified: {}", error.what());
    throw Error(failure_);
  }
  seconds_spent_ += stopwatch.seconds();
  return result;
}

}  // namespace nibble
