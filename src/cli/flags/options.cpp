#include "cli/flags/options.h"

#include <fmt/ranges.h>

#include <iostream>
#include <limits>
#include <set>

#include "base/log/structured_log.h"
#include "base/os/system.h"
#include "base/strings.h"
#include "cli/commands/version.h"
#include "cli/flags/adapter_flags.h"
#include "cli/flags/completion.h"
#include "cli/flags/flags.h"
#include "cli/flags/help.h"
#include "cli/flags/image_flags.h"
#include "cli/flags/parser.h"
#include "cli/flags/speculation_flags.h"
#include "cli/flags/values.h"
#include "cli/flags/vllm_flags.h"

namespace nibble {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 50;

void apply_log_level(std::string_view name) {
  const std::string level = lower_case(name);
  if (level == "debug" || level == "notset") set_log_level(LogLevel::debug);
  if (level == "info") set_log_level(LogLevel::info);
  if (level == "warning") set_log_level(LogLevel::warning);
  if (level == "error" || level == "critical") set_log_level(LogLevel::error);
}

int64_t parse_gibibytes(std::string_view flag, std::string_view text) {
  return static_cast<int64_t>(parse_number(flag, text, 0.0, 1e6) * 0x1p30);
}

void add_cache_folder_flag(Flags& flags, ModelLocation& location) {
  flags.value("--download-dir", "DIR", "In place of the Hugging Face cache",
              [&](const std::string& text) { location.cache_folder = text; });
}

void add_hub_flags(Flags& flags, ModelLocation& location) {
  flags.text("--revision", "REF", "A branch, tag or commit on the Hub (main)", location.revision);
  add_cache_folder_flag(flags, location);
  flags.list("--hf-token", Arity::optional, "TOKEN", "In place of HF_TOKEN", [&](const Flags::Values& values) {
    // Alone, it asks for the stored token, which is the default.
    if (!values.empty() && lower_case(values.back()) != "true") location.token = values.back();
  });
}

void add_source_flags(Flags& flags, ModelOptions& model) {
  flags.group("Model");
  // The parser itself acts on these two.
  flags.value("--model", "", "", [](const std::string&) {});
  flags.value("--config", "FILE", "Flags in YAML; the command line beats them", [](const std::string&) {});
  add_hub_flags(flags, model.location);
  flags.json("--hf-overrides", "Laid over config.json", model.plan.overrides);
  flags.value(
      "--load-format", "auto|dummy", "dummy fills the real plan with random weights", [&](const std::string& text) {
        require_one_of("--load-format", text,
                       {"auto", "dummy", "safetensors", "hf", "fastsafetensors", "runai_streamer", "bitsandbytes"});
        model.plan.random_weights = text == "dummy";
      });
  flags.value("--quantization", "fp8|int8|int4", "Quantize a 16-bit model at load. A quantized one needs no flag",
              [&](const std::string& text) {
                model.plan.must_be_quantized = text != "None" && text != "none";
                model.plan.quantize = parse_codes(text);
              });
  flags.value("--quantize-rest", "fp8|int8|int4", "Likewise for what a quantized model left in 16 bits, and its head",
              [&](const std::string& text) {
                require_one_of("--quantize-rest", text, {"fp8", "int8", "int4"});
                model.plan.quantize_rest = parse_codes(text);
              });
  flags.enables("--enable-w8a8", "Use 8-bit tensor cores where the checkpoint has 8-bit activations (on)",
                model.plan.w8a8);
  flags.enables("--language-model-only", "Load no vision tower; write no towers or draft layers",
                model.language_model_only);
}

void add_task_flags(Flags& flags, TaskOptions& task) {
  flags.group("Embedding and reranking");
  const auto take_task = [&task](std::string_view name) {
    if (name == "generate") task.pools = false;
    if (name.starts_with("embed")) task.wanted = ModelTask::embed;
    if (name == "classify" || name == "score") task.wanted = ModelTask::score;
  };
  flags.value("--runner", "auto|generate|pooling", "pooling gives embeddings or scores; auto follows the checkpoint",
              [&](const std::string& text) {
                const std::string runner = lower_case(text);
                require_one_of("--runner", runner, {"auto", "none", "generate", "pooling"});
                if (runner == "generate" || runner == "pooling") task.pools = runner == "pooling";
              });
  flags.value("--convert", "auto|embed|classify", "Use a language model as an embedder, or as a reranker",
              [take_task](const std::string& text) {
                require_one_of("--convert", lower_case(text), {"auto", "none", "embed", "classify"});
                take_task(lower_case(text));
              });
  flags.value("--task", "", "", [take_task](const std::string& text) {
    require_one_of("--task", lower_case(text), {"auto", "none", "generate", "embed", "embedding", "classify", "score"});
    take_task(lower_case(text));
  });
  flags.json("--pooler-config", "pooling_type, use_activation and dimensions, in place of the checkpoint's",
             task.pooler);
  flags.json("--override-pooler-config", "", task.pooler);
}

void add_device_flags(Flags& flags, ModelOptions& model) {
  flags.group("Device");
  flags.value("--device", "auto|cpu|cuda|vulkan[:0,1]", "auto takes a GPU if there is one",
              [&](const std::string& text) { parse_device(text, model); });
  flags.value("--device-ids", "", "",
              [&](const std::string& text) { parse_device("cuda:" + replace_all(text, " ", ""), model); });
  flags.number("--threads", "CPU threads (one for each core)", model.placement.threads, 1, 4096);
  flags.value("--dtype", "auto|float32", "float32 is the plain, exact path; the others are the fast one",
              [&](const std::string& text) {
                require_one_of("--dtype", text, {"auto", "bfloat16", "half", "float16", "float", "float32"});
                model.placement.precision = text == "float32" || text == "float" ? Precision::float32 : Precision::fast;
              });
  flags.number("--tensor-parallel-size", "Ranks that share each layer; also -tp (1)", model.plan.ranks, 1, kMaxRanks);
  flags.number("--pipeline-parallel-size", "Stages that each have some of the layers; also -pp (1)", model.plan.stages,
               1, kMaxRanks);
  flags.number("--data-parallel-size", "Replicas of the whole model; also -dp (1)", model.placement.replicas, 1,
               kMaxRanks);
  flags.enables("--enable-expert-parallel", "Give ranks whole experts; also -ep", model.plan.expert_parallel);
  flags.disables("--enforce-eager", "Replay no CUDA graphs or Vulkan commands", model.placement.graphs);
}

void add_memory_flags(Flags& flags, ModelOptions& model) {
  flags.group("Memory and scheduling");
  flags.value("--max-model-len", "N|auto", "Prompt and output together (the model's, or what fits)",
              [&](const std::string& text) {
                model.memory.context =
                    text == "auto" || text == "-1" ? 0 : parse_size("--max-model-len", text, Config::kMaxSize);
              });
  flags.number("--gpu-memory-utilization", "The share of each GPU's memory to take (0.92)",
               model.placement.memory_utilization, 1e-3, 1.0);
  flags.number("--device-memory-utilization", "", model.placement.memory_utilization, 1e-3, 1.0);
  flags.size("--memory-limit", "The most to take of each device, for all models together", model.placement.memory_limit,
             kMaxBytes);
  flags.size("--kv-cache-memory-bytes", "The most for each rank's KV cache", model.memory.cache_bytes, kMaxBytes);
  flags.value(
      "--kv-offloading-size", "GIB", "Keep a larger prefix cache in host memory (0)", [&](const std::string& text) {
        model.memory.host_cache_bytes = lower_case(text) == "none" ? 0 : parse_gibibytes("--kv-offloading-size", text);
      });
  flags.value("--cpu-offload-gb", "GIB|auto",
              "Experts or layers that each GPU leaves to the CPU; 0 is none (auto: what does not fit)",
              [&](const std::string& text) {
                model.placement.offload_bytes.reset();
                if (text != "auto" && lower_case(text) != "none") {
                  model.placement.offload_bytes = parse_gibibytes("--cpu-offload-gb", text);
                }
              });
  flags.value("--expert-cache-bytes", "N", "Each GPU's cache of the experts in host memory (most of what is spare)",
              [&](const std::string& text) {
                model.memory.expert_cache.bytes = text == "0" ? 0 : parse_size("--expert-cache-bytes", text, kMaxBytes);
              });
  flags.value("--kv-cache-dtype", "auto|fp8", "fp8 halves the cache, using the checkpoint's scales",
              [&](const std::string& text) {
                require_one_of("--kv-cache-dtype", text, {"auto", "bfloat16", "float16", "fp8", "fp8_e4m3"});
                model.plan.fp8_cache = text.starts_with("fp8");
              });
  flags.size("--max-num-seqs", "Sequences in a step (128 on CPU, 256 on GPU)", model.memory.sequences, 1 << 14);
  flags.size("--max-num-batched-tokens", "Tokens in a step (512 on CPU, 2048 or 8192 on GPU)", model.memory.step_tokens,
             1 << 20);
  flags.size("--max-num-active-seqs", "", model.memory.sequences, 1 << 14);
  flags.size("--max-num-scheduled-tokens", "", model.memory.step_tokens, 1 << 20);
  flags.enables("--enable-prefix-caching", "Reuse the KV of shared prefixes (on)", model.prefix_caching);
  flags.value("--scheduling-policy", "fcfs|priority", "priority serves the lowest `priority` first (fcfs)",
              [&](const std::string& text) {
                require_one_of("--scheduling-policy", text, {"fcfs", "priority"});
                model.priority_scheduling = text == "priority";
              });
  flags.value("--step-timeout", "SECONDS", "A longer step fails every request and ends the program; 0 is none (300)",
              [&](const std::string& text) { model.step_timeout = parse_number("--step-timeout", text, 0.0, 1e9); });
  flags.number("--seed", "For requests that have none (0; random in run)", model.seed, int64_t{0},
               std::numeric_limits<int64_t>::max());
}

void add_text_flags(Flags& flags, TextOptions& text) {
  flags.group("Text");
  flags.text("--tokenizer", "MODEL", "Take the tokenizer and template from there", text.tokenizer);
  flags.text("--tokenizer-revision", "REF", "Of --tokenizer (main)", text.tokenizer_revision);
  flags.enables("--skip-tokenizer-init", "Serve token ids even if there is no tokenizer", text.skip_tokenizer);
  flags.text("--chat-template", "FILE|TEXT", "In place of the checkpoint's", text.chat.chat_template);
  flags.text("--chat-template-content-format", "auto|string|openai", "How content reaches the template",
             text.chat.content_format);
  flags.text("--default-chat-template-kwargs", "JSON", "A request's own values win", text.chat.template_kwargs);
  flags.toggle("--enable-auto-tool-choice", "Always so", [](bool) {});
  flags.text("--tool-call-parser", "NAME", "Chosen from the model by default", text.chat.tool_call_parser);
  flags.text("--reasoning-parser", "NAME", "Chosen from the model by default", text.chat.reasoning_parser);
  flags.text("--generation-config", "auto|vllm|DIR", "Where sampling defaults come from; vllm is none",
             text.generation_config);
  flags.json("--override-generation-config", "Laid over those defaults", text.generation_overrides);
}

void add_api_flags(Flags& flags, ApiOptions& api) {
  flags.group("API");
  flags.texts("--served-model-name", "NAME", "The first appears in replies (MODEL)", api.model_names);
  flags.number("--max-logprobs", "-1 lifts the cap (20)", api.max_logprobs, -1, Config::kMaxSize);
  flags.enables("--trust-request-chat-template", "Let requests bring a template", api.trust_request_chat_template);
  flags.enables("--return-tokens-as-token-ids", "Write log-probabilities' tokens as token_id:N",
                api.return_tokens_as_token_ids);
  flags.enables("--enable-prompt-tokens-details", "Report cached tokens", api.enable_prompt_tokens_details);
  flags.enables("--enable-force-include-usage", "Put usage on every chunk", api.enable_force_include_usage);
}

void add_server_flags(Flags& flags, ServerOptions& server) {
  flags.group(kServerGroup);
  flags.text("--host", "ADDRESS", "0.0.0.0 is every interface (127.0.0.1)", server.host);
  flags.number("--port", "(8000)", server.port, 0, 65535);
  flags.text("--uds", "PATH", "A Unix socket, in place of host and port", server.uds);
  flags.texts("--api-key", "KEY", "Accepted bearer tokens (VLLM_API_KEY)", server.api_keys);
  flags.value("--api-key-file", "FILE", "More of them, one on each line", [&](const std::string& path) {
    std::ranges::copy(read_key_file(path), std::back_inserter(server.api_keys));
  });
  flags.text("--ssl-keyfile", "FILE", "For TLS", server.ssl_keyfile);
  flags.text("--ssl-certfile", "FILE", "For TLS", server.ssl_certfile);
  flags.text("--root-path", "PATH", "The prefix that a proxy adds", server.root_path);
  flags.texts("--allowed-origins", "ORIGIN", "For CORS (*)", server.allowed_origins);
  flags.disables("--disable-web-page", "Serve no page at /", server.web_page);
  flags.size("--max-queued-requests", "More are told 429 (4096)", server.max_queued_requests, Config::kMaxSize);
  flags.size("--max-num-queued-reqs", "", server.max_queued_requests, Config::kMaxSize);
  flags.number("--client-timeout", "Seconds that a client may stall (30)", server.client_timeout_seconds, 0.01, 1e6);
  flags.number("--shutdown-timeout", "Seconds that requests may run on after SIGTERM (25)", server.shutdown_seconds,
               0.0, 1e6);
  flags.number("--sse-keep-alive-interval", "Seconds of silence before a stream shows life, or 0 for never (10)",
               server.stream_silence_seconds, 0.0, 1e6);
  flags.enables("--enable-log-requests", "Log prompts and settings", server.log_requests);
  flags.disables("--disable-log-stats", "Log no throughput lines", server.log_stats);
  flags.disables("--disable-uvicorn-access-log", "Log no line for each request", server.log_access);
}

void add_write_flags(Flags& flags, Command command, WriteOptions& write) {
  flags.positional("OUT", "A new folder", write.folder, true);
  flags.size("--max-shard-size", "Bytes in each file (5g)", write.shard_bytes, kMaxBytes);
  if (command == Command::convert) {
    return flags.value("--to", "compressed-tensors|gptq|awq|bf16", "Only bf16 changes a value (compressed-tensors)",
                       [&](const std::string& text) {
                         require_one_of("--to", write.format = text, {"compressed-tensors", "gptq", "awq", "bf16"});
                       });
  }
  flags.value("--scheme", "NAME", "W4A16, W4A16_ASYM, W8A16, FP8 or NVFP4 (W4A16)", [&](const std::string& text) {
    require_one_of("--scheme", lower_case(text), {"w4a16", "w4a16_asym", "w8a16", "fp8", "nvfp4"});
    write.scheme = text;
  });
  flags.value("--group-size", "32|64|128", "Weights that share a scale, in the integer schemes (128)",
              [&](const std::string& text) {
                require_one_of("--group-size", text, {"32", "64", "128"});
                write.group = std::stoi(text);
              });
  flags.number("--bits", "A mean to spend on 8-bit matrices among 4-bit ones, as in 4.5", write.bits, 4.0, 9.0);
  flags.value("--text", "FILE", "To calibrate on, by GPTQ", [&](const std::string& text) {
    if (text.empty()) fail_usage("--text is empty. Name a file");
    write.text_file = text;
  });
  flags.size("--calibration-tokens", "The most to take of that text (64K)", write.calibration_tokens, Config::kMaxSize);
}

void add_run_flags(Flags& flags, RunOptions& run) {
  flags.positional("PROMPT", "Piped input goes before it. Without one, it chats", run.prompt);
  flags.list("--image", Arity::repeated, "FILE|URL", "Show it with the first question; may be repeated",
             [&](const Flags::Values& values) { run.images = values; });
  flags.text("--system", "TEXT", "The system prompt", run.system_prompt);
  flags.disables("--disable-history", "Neither read nor write the file of earlier messages", run.history);
  flags.group("Sampling (by default, the model's own)");
  flags.size("--max-tokens", "The longest answer", run.max_tokens, Config::kMaxSize);
  flags.text("--stop", "TEXT", "An answer ends before this", run.stop);
  flags.number("--temperature", "0 is greedy", run.temperature, 0.0F, 100.0F);
  flags.number("--top-p", "Keep the likeliest tokens, up to this probability", run.top_p, 1e-6F, 1.0F);
  flags.number("--top-k", "Keep so many tokens; 0 is all", run.top_k, -1, Config::kMaxSize);
  flags.number("--min-p", "Drop tokens less likely than this share of the likeliest", run.min_p, 0.0F, 1.0F);
  flags.number("--presence-penalty", "Against tokens that the answer has", run.presence_penalty, -2.0F, 2.0F);
  flags.number("--frequency-penalty", "Likewise, for each time", run.frequency_penalty, -2.0F, 2.0F);
  flags.number("--repetition-penalty", "Against those of the prompt too; 1 is none", run.repetition_penalty, 0.01F,
               100.0F);
}

// For the commands that run no model. False for any other.
bool add_flags_without_model(Flags& flags, Options& options) {
  ModelLocation& location = options.model.location;
  if (options.command == Command::list) {
    flags.enables("--json", "Print JSON", options.json);
    add_cache_folder_flag(flags, location);
    add_device_flags(flags, options.model);
  } else if (options.command == Command::pull) {
    flags.positional("ID", "A Hub id", location.model, true);
    flags.enables("--force", "Download it even if it would not load", options.cache.force);
    add_hub_flags(flags, location);
  } else if (options.command == Command::rm) {
    flags.positional("ID...", "Hub ids, as `nibble list` shows them", options.cache.models, true);
    flags.value("--revision", "REF", "Only this branch, tag or commit (all)", [&](const std::string& text) {
      if (text.empty()) fail_usage("--revision is empty. Leave it out to remove every revision");
      options.cache.revision = text;
    });
    flags.enables("--yes", "Do not ask; also -y", options.cache.force);
    add_cache_folder_flag(flags, location);
  } else if (options.command == Command::completion) {
    flags.positional("bash|zsh|fish", "The shell", options.shell, true);
  } else {
    return false;
  }
  return true;
}

void add_own_flags(Flags& flags, Options& options) {
  if (writes_checkpoint(options.command)) return add_write_flags(flags, options.command, options.write);
  if (options.command == Command::run) {
    add_run_flags(flags, options.run);
  } else if (options.command == Command::check) {
    flags.enables("--deep", "Also read the values", options.check.deep);
    flags.enables("--self-test", "Test the device's kernels, in place of a MODEL", options.check.self_test);
    flags.value("--device-memory", "N[,...]", "Answer for GPUs with this much memory each, or stage by stage",
                [&placement = options.model.placement](const std::string& text) {
                  std::vector<int64_t> sizes;
                  for (const std::string& size : split(text, ',')) {
                    sizes.push_back(parse_size("--device-memory", size, kMaxBytes));
                  }
                  if (sizes.empty()) fail_usage("--device-memory is empty. Give a size, such as 24G");
                  placement.device_memory = sizes.front();
                  placement.unequal_memory = sizes.size() == 1 ? std::vector<int64_t>() : sizes;
                });
  } else if (options.command == Command::compare) {
    flags.positional("... ORIGINAL", "More candidates, then the original. Without it, only perplexity is measured",
                     options.compare.others);
    flags.text("--text", "FILE", "In place of the built-in text", options.compare.text_file);
    flags.enables("--exact-original", "Run ORIGINAL in float32, whatever --dtype says", options.compare.exact_original);
  } else if (options.command == Command::bench) {
    flags.counts("--prompt-tokens", "Lengths of prefill; 0 is none (512)", options.bench.prompt_tokens);
    flags.counts("--batch", "Sequences that decode together; 0 is none (1)", options.bench.batches);
    flags.counts("--depth", "Tokens in each one's cache when it starts (16)", options.bench.depths);
    flags.size("--decode-tokens", "Steps that are timed (64)", options.bench.decode_tokens, 1 << 20);
    flags.size("--repeats", "The median counts (3)", options.bench.repeats, 1000);
    flags.number("--temperature", "0 is greedy (0)", options.bench.temperature, 0.0F, 100.0F);
    flags.number("--top-p", "Keep the likeliest tokens, up to this probability (1)", options.bench.top_p, 1e-6F, 1.0F);
    flags.number("--synthetic-routing", "Experts in host memory are chosen at random, but this share repeats",
                 options.model.memory.expert_cache.synthetic_repeats, 0.0F, 1.0F);
  }
  if (options.command != Command::serve && options.command != Command::run) {
    flags.enables("--json", "Print JSON", options.json);
  }
}

void take_positionals(const std::vector<std::string>& words, const Flags& flags, std::string_view command) {
  const std::vector<Positional>& positionals = flags.positionals();
  if (words.size() < positionals.size() && positionals[words.size()].required) {
    fail_usage("{} is required. `nibble {} --help` explains", positionals[words.size()].name, command);
  }
  for (size_t i = 0; i < words.size(); ++i) {
    if (i == positionals.size() && (i == 0 || !positionals.back().repeats)) {
      fail_usage("The following argument was not expected: {}. `nibble {} --help` explains", printable(words[i]),
                 command);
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
    {Command::serve, "serve", "Serve the OpenAI API",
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

// These need the flags to have been read.
void settle_splits(Options& options) {
  ModelOptions& model = options.model;
  if (const auto layers = environment("VLLM_PP_LAYER_PARTITION"); !layers.empty() && model.plan.stages > 1) {
    for (const std::string& count : split(layers, ',')) {
      model.plan.stage_layers.push_back(parse_number("a part of VLLM_PP_LAYER_PARTITION", trim(count), 0, kMaxRanks));
    }
  }
  const size_t sizes = model.placement.unequal_memory.size();
  if (sizes != 0 && sizes != static_cast<size_t>(model.plan.stages)) {
    fail_usage("--device-memory lists {} sizes, but --pipeline-parallel-size is {}. Give one, or one for each stage",
               sizes, model.plan.stages);
  }
  if (!model.prefix_caching && model.memory.host_cache_bytes != 0) {
    fail_usage("--kv-offloading-size extends the prefix cache, which --no-enable-prefix-caching turns off");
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
  flags.value("--log-level", "LEVEL", "DEBUG, INFO, WARNING or ERROR (VLLM_LOGGING_LEVEL, or INFO)",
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
