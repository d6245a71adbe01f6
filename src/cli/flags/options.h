#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/error.h"
#include "checkpoint/hub/resolve.h"
#include "engine/ranks/placement.h"
#include "plan/memory_plan.h"
#include "server/server.h"

namespace nibble {

enum class Command : uint8_t { serve, run, check, compare, bench, quantize, convert, list, pull, rm, completion };

constexpr bool writes_checkpoint(Command command) {
  return command == Command::quantize || command == Command::convert;
}

struct DrafterLocation {
  ModelLocation location;
  std::string subfolder;
};

// What every command needs in order to load a model.
struct ModelOptions {
  ModelLocation location;
  std::optional<DrafterLocation> drafter;
  PlanOptions plan;
  Placement placement;
  bool choose_device = true;  // a GPU if there is one
  MemoryOptions memory;
  bool inherits_context = false;  // from the flags for all of several models, which a pooling model need not reach
  bool language_model_only = false;
  bool prefix_caching = true;
  bool paces_steps = true;
  bool priority_scheduling = false;  // lowest `priority` first, in place of first come, first served
  std::optional<uint64_t> seed;
  double step_timeout = 300;  // seconds, after which a step counts as stuck; 0 is no limit
};

struct TextOptions {
  std::string tokenizer;  // a folder or a Hub id; empty is the model's own
  std::string tokenizer_revision;
  bool skip_tokenizer = false;
  ChatOptions chat;
  std::string generation_config = "auto";
  Config generation_overrides;
  ImageOptions images;
};

struct RunOptions {
  std::optional<std::string> prompt;
  int max_tokens = 0;               // 0 lets the answer fill the context
  std::vector<std::string> images;  // files or URLs, for the first question
  std::string system_prompt;
  std::vector<std::string> stop;
  bool history = true;
  Config sampling;  // laid over the generation config
};

struct CacheOptions {
  std::vector<std::string> models;  // to remove
  std::string revision;             // of those; empty is all
  bool force = false;               // pull what would not load, or remove without asking
};

struct CheckOptions {
  bool deep = false;
  bool self_test = false;
};

struct CompareOptions {
  std::vector<std::string> others;  // further candidates, and last the original
  std::string text_file;
  bool exact_original = false;
};

struct WriteOptions {
  std::string folder;
  int64_t shard_bytes = 5'000'000'000;
  std::string format = "compressed-tensors";  // to convert to
  // To quantize.
  std::string scheme = "W4A16";
  int group = 0;  // 0 is the scheme's own
  double bits = 0;
  std::string text_file;
  std::optional<int> calibration_tokens;
};

struct BenchOptions {
  std::vector<int> prompt_tokens = {512};
  std::vector<int> batches = {1};
  std::vector<int> depths = {16};
  int decode_tokens = 64;
  int repeats = 3;
  float temperature = 0;
  float top_p = 1;
};

struct Options {
  Command command = Command::serve;
  ModelOptions model;
  TextOptions text;
  ApiOptions api;
  ServerOptions server;
  RunOptions run;
  CacheOptions cache;
  CheckOptions check;
  CompareOptions compare;
  BenchOptions bench;
  WriteOptions write;
  std::string shell;  // to write a completion script for
  bool json = false;
  std::vector<std::string> notes;  // on flags that were accepted and change nothing
  // If --config lists several models: these same options, with each one's own laid over them.
  std::vector<Options> models;
};

// Nothing if the help, the version or completions were asked for, and have been printed.
std::optional<Options> parse_options(std::vector<std::string> arguments);

}  // namespace nibble
