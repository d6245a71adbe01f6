#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace nibble {

enum class Arity : uint8_t { none, one, many };

// A command's long flags, with their dashes.
using FlagTable = std::map<std::string, Arity, std::less<>>;

struct Spelled {
  std::vector<std::string> arguments;
  std::vector<std::string> notes;
};

// Rewrites what vLLM accepts into plain flags, each given once: underscores, -tp, prefixes, --flag.key for JSON,
// and the flags of a --config file, which the command line beats. The file may also hold `serving_flags` that the
// command lacks, and they are skipped.
Spelled respell(const std::vector<std::string>& arguments, const FlagTable& flags, const FlagTable& serving_flags);

}  // namespace nibble
