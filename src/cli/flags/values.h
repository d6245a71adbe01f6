#pragma once

#include <charconv>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "cli/flags/options.h"

// The values of flags, as vLLM writes them. A bad one is a UsageError that names the flag.
namespace nibble {

inline constexpr int64_t kMaxBytes = int64_t{1} << 50;

// k, m, g and t are powers of 1000, and their capitals powers of 1024.
int64_t parse_size(std::string_view flag, std::string_view text, int64_t most);

template <class Number>
Number parse_number(std::string_view flag, std::string_view text, Number least, Number most) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !(value >= least && value <= most)) {
    fail_usage("{} is '{}', but must be a {}number from {} to {}", flag, printable(text),
               std::is_integral_v<Number> ? "whole " : "", least, most);
  }
  return value;
}

// In bytes.
int64_t parse_gibibytes(std::string_view flag, std::string_view text);

// Sizes, apart or with commas between them. A 0 is left out.
std::vector<int> parse_counts(std::string_view flag, const std::vector<std::string>& values);

// auto, cpu, cuda or vulkan; or cuda:0,1 or vulkan:0,1, with a GPU for each rank.
void parse_device(std::string_view text, ModelOptions& options);

// int4, int8 or fp8; nothing for any other name.
std::optional<CodeKind> parse_codes(std::string_view name);

Config parse_json_flag(const std::string& flag, std::string_view text);

// Plain values, or one JSON list.
std::vector<std::string> parse_list_flag(const std::string& flag, const std::vector<std::string>& values);

// One on each line. A file with none is refused, as it would leave the server open.
std::vector<std::string> read_key_file(const std::string& path);

void require_one_of(std::string_view flag, std::string_view value, const std::vector<std::string_view>& allowed);

}  // namespace nibble
