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
// and the flags of a --config file, which the command line beats.
Spelled respell(const std::vector<std::string>& arguments, const FlagTable& flags, size_t most_positionals);

}  // namespace nibble
