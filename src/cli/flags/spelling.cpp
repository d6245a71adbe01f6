#include "cli/flags/spelling.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/strings.h"
#include "cli/flags/config_file.h"
#include "cli/flags/values.h"

namespace nibble {
namespace {

constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kShortForms = {{
    {"-dcp", "--decode-context-parallel-size"},
    {"-tp", "--tensor-parallel-size"},
    {"-pp", "--pipeline-parallel-size"},
    {"-dp", "--data-parallel-size"},
    {"-ep", "--enable-expert-parallel"},
    {"-cc", "--compilation-config"},
    {"-q", "--quantization"},
    {"-sc", "--speculative-config"},
    {"-O", "--optimization-level"},
    {"-h", "--help"},
}};

struct Given {
  std::string flag;
  std::vector<std::string> values;
  bool dotted = false;
};

// Negative numbers and text with spaces are values.
bool looks_like_flag(std::string_view word) {
  const std::string_view name = word.substr(0, word.find('='));
  return word.size() > 1 && word[0] == '-' && std::isdigit(static_cast<unsigned char>(word[1])) == 0 &&
         name.find(' ') == std::string_view::npos;
}

std::string positive_form(const std::string& flag) { return flag.starts_with("--no-") ? "--" + flag.substr(5) : flag; }

std::string full_name(std::string name, const FlagTable& flags) {
  std::ranges::replace(name, '_', '-');
  for (const auto& [brief, full] : kShortForms) {
    if (name == brief) name = full;
  }
  if (flags.contains(name)) return name;
  std::vector<std::string> completions;
  for (auto flag = flags.lower_bound(name); flag != flags.end() && flag->first.starts_with(name); ++flag) {
    completions.push_back(flag->first);
  }
  if (completions.empty()) fail_usage("{} is not a flag of this command. --help lists them", printable(name));
  if (completions.size() > 1) {
    fail_usage("{} could mean {}", printable(name), printable(fmt::format("{}", fmt::join(completions, " or "))));
  }
  return completions.front();
}

Json json_or_text(const std::string& value) {
  try {
    return parse_json(value, "");
  } catch (const Error&) {
    return value;
  }
}

// "a.b" sets a member, and "a.list+" appends values that commas separate.
void set_member(Json& document, std::string_view path, const std::string& value) {
  const bool appends = path.ends_with('+');
  path.remove_suffix(appends ? 1 : 0);
  if (std::ranges::count(path, '.') >= kMaxJsonDepth) {
    fail_usage("a flag's keys are nested more than {} levels deep", kMaxJsonDepth);
  }
  Json* member = &document;
  for (const std::string& key : split(path, '.')) {
    if (!member->is_object()) *member = Json::object();
    member = &(*member)[key];
  }
  if (!appends) {
    *member = json_or_text(value);
    return;
  }
  if (!member->is_array()) *member = Json::array();
  for (const std::string& item : split(value, ',')) member->push_back(json_or_text(item));
}

// Turns the value of one member into the flag's whole JSON.
void fold_member(Given& given, std::string_view path, const std::optional<Given>& earlier) {
  Json document = earlier ? json_or_text(earlier->values.front()) : Json::object();
  set_member(document, path, given.values.front());
  given.values = {document.dump(-1, ' ', false, Json::error_handler_t::replace)};
}

class Speller {
 public:
  Speller(const FlagTable& flags, const FlagTable& serving_flags) : flags_(flags), serving_flags_(serving_flags) {}

  Spelled spell(const std::vector<std::string>& arguments) {
    for (next_ = arguments.begin(), end_ = arguments.end(); next_ != end_;) {
      if (*next_ == "--") {
        positionals_.insert(positionals_.end(), next_ + 1, end_);
        break;
      }
      if (looks_like_flag(*next_)) {
        read_flag(*next_++);
      } else {
        positionals_.push_back(*next_++);
      }
    }
    if (const std::optional<Given> model = take("--model")) {
      positionals_.insert(positionals_.begin(), model->values.front());
    }
    if (const std::optional<Given> config = take("--config")) add_file(config->values.front());
    if (const std::optional<Given> model = take("--model"); model && positionals_.empty()) {
      positionals_.insert(positionals_.begin(), model->values.front());
    }

    Spelled spelled{.notes = std::move(notes_)};
    for (const Given& given : given_) {
      if (given.values.empty()) spelled.arguments.push_back(given.flag);
      for (const std::string& value : given.values) {
        spelled.arguments.insert(spelled.arguments.end(), {given.flag, value});
      }
    }
    spelled.arguments.emplace_back("--");
    spelled.arguments.insert(spelled.arguments.end(), positionals_.begin(), positionals_.end());
    return spelled;
  }

 private:
  std::vector<Given>::iterator find(const std::string& flag) {
    return std::ranges::find(given_, positive_form(flag), [](const Given& given) { return positive_form(given.flag); });
  }

  std::optional<Given> take(const std::string& flag) {
    const auto found = find(flag);
    if (found == given_.end()) return std::nullopt;
    Given given = std::move(*found);
    given_.erase(found);
    return given;
  }

  void read_flag(std::string word) {
    if (word.size() == 3 && word.starts_with("-O")) word.insert(2, "=");
    const size_t equals = word.find('=');
    const std::string name = word.substr(0, equals);
    const size_t dot = name.find('.');
    Given given{.flag = full_name(name.substr(0, dot), flags_), .dotted = dot != std::string::npos};
    const Arity arity = flags_.at(given.flag);
    if (equals != std::string::npos) given.values.push_back(word.substr(equals + 1));
    const auto wants_more = [&] {
      return equals == std::string::npos && (arity == Arity::many || (arity == Arity::one && given.values.empty()));
    };
    while (next_ != end_ && wants_more() && !looks_like_flag(*next_)) given.values.push_back(*next_++);
    check_count(given);

    const std::optional<Given> earlier = take(given.flag);
    if (given.dotted) {
      fold_member(given, name.substr(dot + 1), earlier);
    } else if (earlier) {
      notes_.push_back(fmt::format("{} is given twice; the last one counts", given.flag));
    }
    given_.push_back(std::move(given));
  }

  void check_count(const Given& given) const {
    const Arity arity = flags_.at(given.flag);
    if (arity == Arity::none && (!given.values.empty() || given.dotted)) fail_usage("{} takes no value", given.flag);
    if (arity != Arity::none && given.values.empty()) fail_usage("{} needs a value", given.flag);
    if (arity == Arity::one && given.values.size() > 1) fail_usage("{} takes one value, not a list", given.flag);
  }

  bool is_only_for_serving(std::string name) const {
    std::ranges::replace(name, '_', '-');
    return !flags_.contains(name) && serving_flags_.contains(name);
  }

  void add_file(const std::string& path) {
    std::vector<Given> typed = std::exchange(given_, {});
    for (const FileSetting& setting : read_config_file(path)) {
      try {
        const size_t dot = setting.key.find('.');
        const std::string name = "--" + setting.key.substr(0, dot);
        if (is_only_for_serving(name)) continue;
        Given given{full_name(name, flags_), setting.values, dot != std::string::npos};
        if (given.flag == "--config") fail_usage("one config file cannot name another");
        // A key that a template left empty must not open the server to all.
        if (given.values.empty() && given.flag != "--api-key") {
          notes_.push_back(fmt::format("{} has no value in {}, and is ignored", given.flag, path));
          continue;
        }
        if (flags_.at(given.flag) == Arity::none && setting.truth) {
          given.values.clear();
          if (!*setting.truth) {
            given.flag = given.flag.starts_with("--no-") ? positive_form(given.flag) : "--no-" + given.flag.substr(2);
          }
          if (!flags_.contains(given.flag)) continue;
        }
        check_count(given);
        if (given.dotted) fold_member(given, setting.key.substr(dot + 1), take(given.flag));
        if (find(given.flag) == given_.end()) given_.push_back(std::move(given));
      } catch (const UsageError& error) {
        fail_usage("{}: {}", printable(path), error.what());
      }
    }
    for (Given& given : typed) {
      take(given.flag);
      given_.push_back(std::move(given));
    }
  }

  const FlagTable& flags_;
  const FlagTable& serving_flags_;
  std::vector<std::string>::const_iterator next_;
  std::vector<std::string>::const_iterator end_;
  std::vector<Given> given_;
  std::vector<std::string> positionals_;
  std::vector<std::string> notes_;
};

}  // namespace

Spelled respell(const std::vector<std::string>& arguments, const FlagTable& flags, const FlagTable& serving_flags) {
  return Speller(flags, serving_flags).spell(arguments);
}

}  // namespace nibble
