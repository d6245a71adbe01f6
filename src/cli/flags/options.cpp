#include "cli/flags/options.h"

#include <fmt/ranges.h>

#include <iostream>
#include <set>

#include "base/log/structured_log.h"
#include "base/os/environment.h"
#include "base/strings.h"
#include "cli/commands/version.h"
#include "cli/flags/completion.h"
#include "cli/flags/flags.h"
#include "cli/flags/groups/adapter_flags.h"
#include "cli/flags/groups/groups.h"
#include "cli/flags/groups/speculation_flags.h"
#include "cli/flags/help.h"
#include "cli/flags/parser.h"
#include "cli/flags/values.h"
#include "cli/flags/vllm_flags.h"

namespace nibble {
namespace {

void apply_log_level(std::string_view name) {
  const std::string level = lower_case(name);
  if (level == "notset" || level == "debug" || level == "info") set_log_level(LogLevel::info);
  if (level == "warning") set_log_level(LogLevel::warning);
  if (level == "error" || level == "critical") set_log_level(LogLevel::error);
}

void take_positionals(const std::vector<std::string>& words, const Flags& flags, std::string_view command) {
  const std::vector<Positional>& positionals = flags.positionals();
  if (words.size() < positionals.size() && positionals[words.size()].required) {
    fail_usage("{} is required. `nibble {} --help` explains", positionals[words.size()].name, command);
  }
  for (size_t i = 0; i < words.size(); ++i) {
    if (i == positionals.size() && (i == 0 || !positionals.back().repeats)) {
      const bool after_prompt = i != 0 && positionals.back().name == "PROMPT";
      fail_usage("The following argument was not expected: {}. {}`nibble {} --help` explains", printable(words[i]),
                 after_prompt ? "Put quotes round a PROMPT of several words. " : "", command);
    }
    positionals[std::min(i, positionals.size() - 1)].take(words[i]);
  }
}

struct CommandFacts {
  Command command;
  const char* name;
  const char* summary;
  const char* examples;
};

constexpr auto kCommands = std::to_array<CommandFacts>({
    {Command::serve, "serve", "Serve the OpenAI API and a web page",
     "  nibble serve HuggingFaceTB/SmolLM2-135M-Instruct\n"
     "  nibble serve ./laguna -tp 2 --max-model-len 128K --api-key secret\n"
     "  nibble serve --config chat-embedder-and-reranker.yaml"},
    {Command::run, "run", "Answer one prompt, or chat",
     "  nibble run HuggingFaceTB/SmolLM2-135M-Instruct 'Why is the sky blue?'\n"
     "  git diff | nibble run ./model 'Write a commit message for this'"},
    {Command::check, "check", "Say from its headers whether a model will load and fit",
     "  nibble check ./laguna\n  nibble check ./laguna --device cuda --device-memory 20G -tp 2"},
    {Command::compare, "compare", "Measure how far a quantized model is from its original",
     "  nibble compare ./smollm2-w4a16 HuggingFaceTB/SmolLM2-135M-Instruct"},
    {Command::bench, "bench", "Measure speed and memory",
     "  nibble bench ./model --prompt-tokens 512,2048 --batch 1,8 --depth 512"},
    {Command::quantize, "quantize", "Write a quantized checkpoint of a 16-bit model",
     "  nibble quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-w4a16\n"
     "  nibble quantize ./llama llama-4.5bit --text sample.txt --bits 4.5"},
    {Command::convert, "convert", "Write a checkpoint again in another format",
     "  nibble convert ./gemma-autoround gemma-ct --to compressed-tensors"},
    {Command::list, "list", "List the downloaded models, and say which run here", "  nibble list --device cpu"},
    {Command::pull, "pull", "Download a model", "  nibble pull HuggingFaceTB/SmolLM2-135M-Instruct"},
    {Command::rm, "rm", "Remove downloaded models", "  nibble rm HuggingFaceTB/SmolLM2-135M-Instruct"},
    {Command::completion, "completion", "Print a shell's completion script",
     "  source <(nibble completion bash)   # in ~/.bashrc, and likewise in ~/.zshrc\n"
     "  nibble completion fish | source    # in ~/.config/fish/config.fish"},
});

void read_environment(Options& options) {
  apply_log_level(environment("VLLM_LOGGING_LEVEL"));
  if (const auto key = environment("VLLM_API_KEY"); !key.empty()) options.server.api_keys = {std::string(key)};
  const auto is_on = [](const char* name) {
    const std::string value = lower_case(trim(environment(name)));
    return value == "1" || value == "true";
  };
  options.model.memory.allow_long_context = is_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN");
  options.server.adapter_routes = is_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING");
  if (const auto seconds = environment("VLLM_HTTP_TIMEOUT_KEEP_ALIVE"); !seconds.empty()) {
    options.server.keep_alive_seconds = parse_number("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", seconds, 0.01, 1e6);
  }
  if (const auto seconds = environment("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"); !seconds.empty()) {
    options.model.step_timeout = parse_number("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", seconds, 0.0, 1e9);
  }
  if (const auto gibibytes = environment("VLLM_CPU_KVCACHE_SPACE"); !gibibytes.empty()) {
    options.model.memory.cpu_cache_bytes = parse_gibibytes("VLLM_CPU_KVCACHE_SPACE", gibibytes);
  }
}

void print_overview() {
  std::cout
      << "nibble serves quantized language models as they are published.\n\nUsage: nibble COMMAND MODEL [flags]\n\n";
  for (const CommandFacts& facts : kCommands) std::cout << fmt::format("  {:12}{}\n", facts.name, facts.summary);
  std::cout << "\nMODEL is a folder or a Hub id. `nibble COMMAND --help` lists the flags, and `nibble --version` the "
               "devices.\n";
}

// Only a server has a use for embeddings and scores, or for several models.
bool serves(Command command) { return command == Command::serve || command == Command::check; }

// A command's flags, which write to `options` and to this.
struct Declared {
  explicit Declared(Options& options);

  Flags flags;
  Flags serving_flags;  // if the command lacks them, only their names are used
  SpeculationFlags speculation;
  AdapterFlags adapters;
  bool wants_help = false;
  bool takes_model = false;
};

Declared::Declared(Options& options) {
  const Command command = options.command;
  flags.group("Options");
  flags.list("--help", Arity::none, "", "Print this; also -h", [&](const Flags::Values&) { wants_help = true; });
  flags.value("--log-level", "info|warning|error", "The least that is logged (VLLM_LOGGING_LEVEL, or info)",
              [](const std::string& text) {
                require_one_of("--log-level", lower_case(text),
                               {"notset", "debug", "info", "warning", "error", "critical"});
                apply_log_level(text);
              });
  flags.value("--log-format", "text|json", "json writes an object on each line (text)", [](const std::string& text) {
    require_one_of("--log-format", text, {"text", "json"});
    set_json_log(text == "json");
  });
  takes_model = !add_flags_without_model(flags, options);
  if (!takes_model) return;
  flags.positional("MODEL", "A folder or a Hub id", options.model.location.model, true);
  add_own_flags(flags, options);
  add_server_flags(serves(command) ? flags : serving_flags, options.server);
  add_api_flags(serves(command) ? flags : serving_flags, options.api);
  add_source_flags(flags, options.model);
  add_task_flags(flags, options.model.plan.task);
  add_device_flags(flags, options.model);
  add_memory_flags(flags, options.model);
  speculation.add_to(flags);
  adapters.add_to(flags, options.model.plan.adapters);
  add_text_flags(command != Command::bench ? flags : serving_flags, options.text);
  add_image_flags(flags, options);
  add_unimplemented_flags(flags, options);
  fit_help(flags, command);
}

// For one of the models that a config file lists, or with no `listed_model` to find which it `lists`.
std::optional<Options> read_options(const CommandFacts& facts, const std::vector<std::string>& arguments,
                                    const FileSettings& listed_model, std::vector<FileSettings>& lists) {
  Options options{.command = facts.command};
  read_environment(options);
  Declared declared(options);
  const Flags& flags = declared.flags;
  ParsedWords words = parse_flags(arguments, listed_model, flags, declared.serving_flags, options.notes);
  if (declared.wants_help) {
    std::cout << fmt::format("{}\n{}\nExamples:\n{}\n", facts.summary, describe_flags(facts.name, flags),
                             facts.examples);
    return std::nullopt;
  }
  if (!declared.takes_model) {
    take_positionals(words.positionals, flags, facts.name);
    return options;
  }
  if (TaskOptions& task = options.model.plan.task; !serves(facts.command) && !writes_checkpoint(facts.command)) {
    if (task.pools == true || task.wanted) {
      fail_usage("{} takes only models that generate text. `nibble serve` gives embeddings and scores", facts.name);
    }
    task.pools = false;
  }
  if (serves(facts.command) && listed_model.empty() && !words.models.empty()) {
    if (!words.positionals.empty()) {
      fail_usage("the config file lists `models`, so {} must be listed there too",
                 printable(words.positionals.front()));
    }
    lists = std::move(words.models);
    return options;
  }
  if (options.check.self_test) {
    if (!words.positionals.empty()) fail_usage("--self-test tests a device, and takes no MODEL");
    return options;
  }
  take_positionals(words.positionals, flags, facts.name);
  declared.speculation.apply(options);
  settle_splits(options);
  check_unimplemented_variables(options);
  options.api.model_root = options.model.location.model;
  if (options.api.model_names.empty()) options.api.model_names = {options.api.model_root};
  declared.adapters.apply(options);
  return options;
}

const CommandFacts* find_command(std::string_view name) {
  const auto* facts = std::ranges::find_if(kCommands, [&](const CommandFacts& known) { return name == known.name; });
  return facts == kCommands.end() ? nullptr : facts;
}

std::string command_names() {
  std::vector<std::string_view> names(kCommands.size());
  std::ranges::transform(kCommands, names.begin(), &CommandFacts::name);
  return fmt::format("{}", fmt::join(names, ", "));
}

void print_completions(std::span<const std::string> words) {
  if (words.size() == 1) {
    for (const CommandFacts& facts : kCommands) {
      if (std::string_view(facts.name).starts_with(words[0])) std::cout << facts.name << '\t' << facts.summary << '\n';
    }
  } else if (const CommandFacts* facts = words.empty() ? nullptr : find_command(words[0])) {
    Options unused{.command = facts->command};
    std::cout << complete_words(words.subspan(1), Declared(unused).flags);
  }
}

}  // namespace

std::optional<Options> parse_options(std::vector<std::string> arguments) {
  if (arguments.empty()) fail_usage("name a command: {}. --help explains them", command_names());
  const std::string name = arguments.front();
  arguments.erase(arguments.begin());
  if (name == "help" && !arguments.empty() && find_command(arguments.front()) != nullptr) {
    return parse_options({arguments.front(), "--help"});
  }
  if (name == "--help" || name == "-h" || name == "help") {
    print_overview();
    return std::nullopt;
  }
  if (name == "--version" || name == "-v") {
    std::cout << describe_version();
    return std::nullopt;
  }
  if (name == kCompleteCommand) {
    print_completions(arguments);
    return std::nullopt;
  }
  const CommandFacts* facts = find_command(name);
  if (facts == nullptr) fail_usage("'{}' is not a command. They are {}", printable(name), command_names());

  std::vector<FileSettings> listed;
  std::optional<Options> options = read_options(*facts, arguments, {}, listed);
  if (!options) return std::nullopt;
  std::set<std::string> names;
  for (const FileSettings& model : std::exchange(listed, {})) {
    Options& own = options->models.emplace_back(read_options(*facts, arguments, model, listed).value());
    own.model.inherits_context = own.model.memory.context == options->model.memory.context;
    Placement& placement = own.model.placement;
    if (own.model.plan.stages > 1 || placement.replicas > 1 || placement.offload_bytes.value_or(0) != 0) {
      fail_usage(
          "--pipeline-parallel-size, --data-parallel-size and --cpu-offload-gb are for a server of one model, and the "
          "config file lists `models`");
    }
    placement.offload_bytes = 0;
    for (const std::string& served : own.api.model_names) {
      if (!names.insert(served).second) {
        fail_usage("two of `models` are named {}. Give each a served-model-name of its own", printable(served));
      }
    }
    for (const AdapterSource& adapter : own.model.plan.adapters.listed) {
      if (!names.insert(adapter.name).second) {
        fail_usage("two models are named {}. List an adapter under the one that it is for", printable(adapter.name));
      }
    }
  }
  return options;
}

}  // namespace nibble
