#include "cli/flags/parser.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/strings.h"

namespace nibble {
namespace {

constexpr auto kShortForms = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"-dcp", "--decode-context-parallel-size"},
    {"-pcp", "--prefill-context-parallel-size"},
    {"-tp", "--tensor-parallel-size"},
    {"-pp", "--pipeline-parallel-size"},
    {"-dp", "--data-parallel-size"},
    {"-dpn", "--data-parallel-rank"},
    {"-dpr", "--data-parallel-start-rank"},
    {"-dpl", "--data-parallel-size-local"},
    {"-dpa", "--data-parallel-address"},
    {"-dpp", "--data-parallel-rpc-port"},
    {"-dpb", "--data-parallel-backend"},
    {"-dph", "--data-parallel-hybrid-lb"},
    {"-dpe", "--data-parallel-external-lb"},
    {"-dpm", "--data-parallel-multi-port-external-lb"},
    {"-n", "--nnodes"},
    {"-r", "--node-rank"},
    {"-asc", "--api-server-count"},
    {"-ac", "--attention-config"},
    {"-dc", "--diffusion-config"},
    {"-ep", "--enable-expert-parallel"},
    {"-cc", "--compilation-config"},
    {"-q", "--quantization"},
    {"-sc", "--speculative-config"},
    {"-O", "--optimization-level"},
    {"-y", "--yes"},
    {"-h", "--help"},
});

struct Given {
  const Flag* flag = nullptr;
  Flag::Values values;
  std::optional<std::string> member;  // the "a.b" of --flag.a.b
};

// By their positive forms, as --x and --no-x overrule each other.
using GivenFlags = std::map<std::string, Given>;

// Negative numbers and text with spaces are values.
bool looks_like_flag(std::string_view word) {
  const std::string_view name = word.substr(0, word.find('='));
  return word.size() > 1 && word[0] == '-' && std::isdigit(static_cast<unsigned char>(word[1])) == 0 &&
         name.find(' ') == std::string_view::npos;
}

std::string positive_form(const std::string& flag) { return flag.starts_with("--no-") ? "--" + flag.substr(5) : flag; }

std::string opposite(const std::string& flag) {
  return flag.starts_with("--no-") ? positive_form(flag) : "--no-" + flag.substr(2);
}

std::string base_name(std::string_view spelled) { return replace_all(spelled.substr(0, spelled.find('.')), "_", "-"); }

const Flag* find_flag(const std::string& spelled, const Flags& flags) {
  const std::string name = long_form(spelled);
  if (const Flag* flag = flags.find(name)) return flag;
  std::vector<std::string> completions;
  for (const Flag& flag : flags.all()) {
    if (flag.name.starts_with(name)) completions.push_back(flag.name);
  }
  if (completions.empty()) fail_usage("{} is not a flag of this command. --help lists them", printable(name));
  // A prefix of a listed flag stays good when vLLM adds another like it.
  const auto is_listed = [&](const std::string& full) { return !flags.find(positive_form(full))->help.empty(); };
  if (std::ranges::count_if(completions, is_listed) == 1) std::erase_if(completions, std::not_fn(is_listed));
  if (completions.size() > 1) {
    std::ranges::sort(completions);
    fail_usage("{} could mean {}", printable(name), printable(fmt::format("{}", fmt::join(completions, " or "))));
  }
  return flags.find(completions.front());
}

// The flag and the member that a name spells, with no values yet.
Given read_name(std::string_view spelled, const Flags& flags) {
  Given given{.flag = find_flag(base_name(spelled), flags)};
  if (const size_t dot = spelled.find('.'); dot != std::string_view::npos) given.member = spelled.substr(dot + 1);
  return given;
}

void check_count(const Given& given) {
  const Flag& flag = *given.flag;
  if (flag.arity == Arity::none && (!given.values.empty() || given.member)) fail_usage("{} takes no value", flag.name);
  const bool needs_value = given.member || flag.arity >= Arity::one;
  if (needs_value && given.values.empty()) fail_usage("{} needs a value", flag.name);
  if (flag.arity != Arity::many && given.values.size() > 1) fail_usage("{} takes one value, not a list", flag.name);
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

// Lays the value of one member over the JSON that its flag has so far.
void add_member(const Given& given, GivenFlags& all) {
  Given& whole = all[given.flag->name];
  Json document = whole.values.empty() ? Json::object() : json_or_text(whole.values.front());
  set_member(document, *given.member, given.values.front());
  whole = {given.flag, {to_json_text(document)}};
}

struct CommandLine {
  GivenFlags flags;
  std::vector<std::string> positionals;
};

CommandLine read_words(const std::vector<std::string>& words, const Flags& flags, std::vector<std::string>& notes) {
  CommandLine line;
  for (auto next = words.begin(); next != words.end();) {
    std::string word = *next++;
    if (word == "--") {
      line.positionals.insert(line.positionals.end(), next, words.end());
      break;
    }
    if (!looks_like_flag(word)) {
      line.positionals.push_back(word);
      continue;
    }
    if (word.size() == 3 && word.starts_with("-O")) word.insert(2, "=");
    const size_t equals = word.find('=');
    Given given = read_name(word.substr(0, equals), flags);
    const Flag& flag = *given.flag;
    if (equals != std::string::npos) {
      given.values.push_back(word.substr(equals + 1));
    } else if (flag.arity != Arity::none) {
      while (next != words.end() && !looks_like_flag(*next) && (flag.arity == Arity::many || given.values.empty())) {
        given.values.push_back(*next++);
      }
    }
    check_count(given);
    if (given.member) {
      add_member(given, line.flags);
    } else if (flag.arity == Arity::repeated && line.flags.contains(flag.name)) {
      line.flags.at(flag.name).values.push_back(given.values.front());
    } else if (!line.flags.insert_or_assign(positive_form(flag.name), given).second) {
      notes.push_back(fmt::format("{} is given twice; the last one counts", flag.name));
    }
  }
  return line;
}

GivenFlags read_settings(const FileSettings& settings, const std::string& path, const Flags& flags,
                         const Flags& serving_flags, std::vector<std::string>& notes) {
  GivenFlags all;
  for (const FileSetting& setting : settings) {
    const std::string spelled = "--" + setting.key;
    if (flags.find(base_name(spelled)) == nullptr && serving_flags.find(base_name(spelled)) != nullptr) continue;
    try {
      Given given = read_name(spelled, flags);
      const Flag& flag = *given.flag;
      if (flag.name == "--config") fail_usage("one config file cannot name another");
      // A key that a template left empty must not open the server to all.
      if (setting.values.empty() && !flag.name.starts_with("--api-key")) {
        notes.push_back(fmt::format("{} has no value in {}, and is ignored", flag.name, path));
        continue;
      }
      if (flag.arity != Arity::none || !setting.truth) {
        given.values = setting.values;
      } else if (!*setting.truth) {
        given.flag = flags.find(opposite(flag.name));
        if (given.flag == nullptr) continue;
      }
      check_count(given);
      if (given.member) {
        add_member(given, all);
      } else {
        all.emplace(positive_form(flag.name), given);
      }
    } catch (const UsageError& error) {
      fail_usage("{}: {}", printable(path), error.what());
    }
  }
  return all;
}

}  // namespace

std::string long_form(const std::string& name) {
  const auto* found = std::ranges::find(kShortForms, name, [](const auto& forms) { return forms.first; });
  return found == kShortForms.end() ? name : std::string(found->second);
}

ParsedWords parse_flags(const std::vector<std::string>& words, const FileSettings& listed_model, const Flags& flags,
                        const Flags& serving_flags, std::vector<std::string>& notes) {
  auto [given, positionals] = read_words(words, flags, notes);
  // A typed --model stands before the positional arguments. One from the file yields to them.
  const bool model_comes_first = given.contains("--model") || positionals.empty();
  ConfigFile file;
  if (const auto config = given.find("--config"); config != given.end()) {
    const std::string path = config->second.values.front();
    file = read_config_file(path);
    given.merge(read_settings(file.settings, path, flags, serving_flags, notes));
    for (const auto& [name, own] : read_settings(listed_model, path, flags, serving_flags, notes)) {
      if (own.flag->group == kServerGroup) {
        fail_usage("{}: {} is the whole server's, so it cannot stand in `models`", printable(path), name);
      }
      given[name] = own;
    }
  }
  if (const auto model = given.find("--model"); model != given.end() && model_comes_first) {
    positionals.insert(positionals.begin(), model->second.values.front());
  }
  for (const Flag& flag : flags.all()) {
    const auto found = given.find(positive_form(flag.name));
    if (found != given.end() && found->second.flag == &flag) flag.take(found->second.values);
  }
  return {std::move(positionals), std::move(file.models)};
}

}  // namespace nibble
