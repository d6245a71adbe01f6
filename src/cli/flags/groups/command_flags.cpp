#include "base/strings.h"
#include "cli/flags/groups/groups.h"

namespace nibble {
namespace {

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
  flags.value("--calibration-tokens", "N", "The most to take of that text (64K)", [&](const std::string& text) {
    write.calibration_tokens = static_cast<int>(parse_size("--calibration-tokens", text, Config::kMaxSize));
  });
}

void add_run_flags(Flags& flags, RunOptions& run) {
  // --top-p sets the generation config's top_p, and so on.
  const auto add_setting = [&](const std::string& name, const char* help, auto least, auto most) {
    flags.value(name, "N", help, [name, least, most, &run](const std::string& text) {
      const std::string setting =
          fmt::format(R"({{"{}": {}}})", replace_all(name.substr(2), "-", "_"), parse_number(name, text, least, most));
      run.sampling = Config::parse(setting, name).filled_from(run.sampling);
    });
  };
  flags.positional("PROMPT", "Piped input goes before it. Without one, it chats", run.prompt);
  flags.list("--image", Arity::repeated, "FILE|URL", "Show it with the first question; may be repeated",
             [&](const Flags::Values& values) { run.images = values; });
  flags.text("--system", "TEXT", "The system prompt", run.system_prompt);
  flags.disables("--disable-history", "Neither read nor write the file of earlier messages", run.history);
  flags.group("Sampling (by default, the model's own)");
  flags.size("--max-tokens", "The longest answer", run.max_tokens, Config::kMaxSize);
  flags.list("--stop", Arity::repeated, "TEXT", "An answer ends before this; may be repeated",
             [&](const Flags::Values& values) { run.stop = values; });
  add_setting("--temperature", "0 is greedy", 0.0F, 100.0F);
  add_setting("--top-p", "Keep the likeliest tokens, up to this probability", 1e-6F, 1.0F);
  add_setting("--top-k", "Keep so many tokens; 0 is all", -1, Config::kMaxSize);
  add_setting("--min-p", "Drop tokens less likely than this share of the likeliest", 0.0F, 1.0F);
  add_setting("--presence-penalty", "Against tokens that the answer has", -2.0F, 2.0F);
  add_setting("--frequency-penalty", "Likewise, for each time", -2.0F, 2.0F);
  add_setting("--repetition-penalty", "Against those of the prompt too; 1 is none", 0.01F, 100.0F);
}

}  // namespace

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

void fit_help(Flags& flags, Command command) {
  using Names = std::vector<std::string_view>;
  const auto hide_groups = [&](const Names& groups) {
    flags.hide([&](const Flag& flag) { return std::ranges::count(groups, flag.group) != 0; });
  };
  const auto keep_only = [&](const Names& names) {
    flags.hide([&](const Flag& flag) { return flag.group != "Options" && std::ranges::count(names, flag.name) == 0; });
  };
  if (command == Command::run) hide_groups({"Embedding and reranking"});
  if (command == Command::bench) hide_groups({"Embedding and reranking", "Images"});
  if (command == Command::convert) {
    keep_only({"--revision", "--download-dir", "--hf-token", "--language-model-only", "--threads"});
  } else if (command == Command::quantize) {
    keep_only({"--revision", "--download-dir", "--hf-token", "--language-model-only", "--threads", "--max-model-len",
               "--tokenizer"});
  } else if (command == Command::compare) {
    keep_only({"--revision", "--download-dir", "--hf-token", "--hf-overrides", "--quantization", "--quantize-rest",
               "--device", "--threads", "--dtype", "--tensor-parallel-size", "--max-model-len", "--kv-cache-dtype",
               "--tokenizer"});
  }
  if (command == Command::quantize || command == Command::compare) {
    flags.reword("--max-model-len", "Tokens in each window of the text (512)");
  }
  if (writes_checkpoint(command)) flags.reword("--language-model-only", "Write no towers or draft layers");
}

}  // namespace nibble
