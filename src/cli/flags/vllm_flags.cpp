#include "cli/flags/vllm_flags.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <filesystem>

#include "base/os/environment.h"
#include "base/strings.h"
#include "cli/flags/vllm_tables.h"

namespace nibble {
namespace {

constexpr auto kHonouredVariables = std::to_array<std::string_view>(
    {"VLLM_API_KEY", "VLLM_LOGGING_LEVEL", "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
     "VLLM_CPU_KVCACHE_SPACE", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_PP_LAYER_PARTITION",
     "VLLM_ALLOW_RUNTIME_LORA_UPDATING"});

struct Setting {
  std::string name;
  Arity arity;
  std::string harmless_values;
  std::string_view reason;

  bool is_harmless(std::string_view value) const {
    const std::string word = lower_case(trim(value));
    return word.empty() || word == "none" || word == "{}" || std::ranges::count(split(harmless_values, '|'), word) > 0;
  }
};

std::vector<Setting> settings_in(std::span<const VllmSettings> table) {
  std::vector<Setting> settings;
  for (const auto& [reason, names] : table) {
    for (const std::string& entry : split(names, ' ')) {
      const std::vector<std::string> parts = split(entry, '=');
      if (parts.size() == 1) {
        settings.push_back({parts[0], Arity::none, "0|false", reason});
      } else if (parts[1] == "...") {
        settings.push_back({parts[0], Arity::many, "", reason});
      } else {
        settings.push_back({parts[0], Arity::one, parts[1], reason});
      }
    }
  }
  return settings;
}

void declare(Flags& flags, const Setting& flag, const std::function<void(const std::string&)>& take) {
  const std::string name = "--" + flag.name;
  if (flag.arity == Arity::none) return flags.toggle(name, "", [take](bool on) { take(on ? "true" : "false"); });
  flags.list(name, flag.arity, "", "", [take](const Flags::Values& values) { std::ranges::for_each(values, take); });
}

void read_structured_outputs_config(const std::string& text, Options& options) {
  for (const auto& [key, value] : parse_json_flag("--structured-outputs-config", text).members()) {
    const bool unset = value.json() == "false" || (value.is_text() && value.text().empty());
    if (unset || key == "backend" || key == "disable_fallback") continue;
    if (key != "reasoning_parser" || !value.is_text()) {
      fail_usage("--structured-outputs-config: {} is not supported. Requests can set their own", printable(key));
    }
    options.text.chat.reasoning_parser = value.text();
  }
  options.notes.emplace_back("--structured-outputs-config chooses no backend: grammars always run on llguidance");
}

}  // namespace

void add_unimplemented_flags(Flags& flags, Options& options) {
  for (const Setting& flag : settings_in(kIgnoredFlags)) {
    declare(flags, flag, [flag, &notes = options.notes](const std::string&) {
      const std::string note = fmt::format("--{} has no effect: {}", flag.name, flag.reason);
      if (notes.empty() || notes.back() != note) notes.push_back(note);
    });
  }
  flags.value("--structured-outputs-config", "", "",
              [&](const std::string& text) { read_structured_outputs_config(text, options); });
  for (const Setting& flag : settings_in(kLackedFlags)) {
    declare(flags, flag, [flag](const std::string& value) {
      if (!flag.is_harmless(value)) fail_usage("--{} is not supported: nibble has no {}", flag.name, flag.reason);
    });
  }
}

void check_unimplemented_variables(Options& options) {
  std::error_code ignored;
  const bool downloads = !std::filesystem::is_directory(options.model.location.model, ignored);
  for (const Setting& variable : settings_in(kLackedVariables)) {
    if (variable.name == "VLLM_USE_MODELSCOPE" && !downloads) continue;
    if (!variable.is_harmless(environment(variable.name.c_str()))) {
      fail_usage("{} is set, and is not supported: nibble has no {}", variable.name, variable.reason);
    }
  }
  std::vector<std::string> unused;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string name = split(*entry, '=').front();
    if (name.starts_with("VLLM_") && std::ranges::count(kHonouredVariables, name) == 0) unused.push_back(name);
  }
  if (!unused.empty()) {
    options.notes.push_back(fmt::format("these variables have no effect: {}", fmt::join(unused, ", ")));
  }
}

}  // namespace nibble
