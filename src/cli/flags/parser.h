#pragma once

#include <string>
#include <vector>

#include "cli/flags/config_file.h"
#include "cli/flags/flags.h"

namespace nibble {

struct ParsedWords {
  std::vector<std::string> positionals;
  std::vector<FileSettings> models;  // that a --config file lists
};

// --tensor-parallel-size for -tp. Any other name stays as it is.
std::string long_form(const std::string& name);

// Reads a command line as vLLM spells it: underscores, -tp, prefixes, --flag.key for JSON, and the flags of a --config
// file, which the command line beats. The file may also hold `serving_flags` that the command lacks; they are skipped.
// Each flag that was given then takes its values once, in the order of declaration. Those of `listed_model` beat all.
ParsedWords parse_flags(const std::vector<std::string>& words, const FileSettings& listed_model, const Flags& flags,
                        const Flags& serving_flags, std::vector<std::string>& notes);

}  // namespace nibble
