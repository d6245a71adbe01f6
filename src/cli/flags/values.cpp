#include "cli/flags/values.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/os/text_file.h"
#include "base/strings.h"

namespace nibble {

int64_t parse_size(std::string_view flag, std::string_view text, int64_t most) {
  double amount = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), amount, std::chars_format::fixed);
  std::string_view unit = text.substr(end - text.data());
  if (unit.size() == 3 && unit.ends_with("iB")) unit.remove_suffix(2);
  if (unit.size() == 2 && unit.ends_with('B')) unit.remove_suffix(1);
  constexpr std::string_view kUnits = "kmgtKMGT";
  const size_t index = unit.size() == 1 ? kUnits.find(unit) : std::string_view::npos;
  if (index != std::string_view::npos) amount = std::round(amount * std::pow(index < 4 ? 1000 : 1024, index % 4 + 1));
  if (error != std::errc() || (!unit.empty() && index == std::string_view::npos) || amount != std::floor(amount) ||
      amount < 1 || amount > static_cast<double>(most)) {
    fail_usage(
        "{} is '{}', but must be a whole number from 1 to {}, such as 4096, 128k (thousands) or 128K (times 1024)",
        flag, printable(text), most);
  }
  return static_cast<int64_t>(amount);
}

int64_t parse_gibibytes(std::string_view flag, std::string_view text) {
  return static_cast<int64_t>(parse_number(flag, text, 0.0, 1e6) * 0x1p30);
}

std::vector<int> parse_counts(std::string_view flag, const std::vector<std::string>& values) {
  std::vector<int> counts;
  for (const std::string& value : values) {
    for (const std::string& item : split(value, ',')) {
      if (item != "0") counts.push_back(static_cast<int>(parse_size(flag, item, Config::kMaxSize)));
    }
  }
  return counts;
}

void parse_device(std::string_view text, ModelOptions& options) {
  options.choose_device = text == "auto";
  options.placement.device = text.starts_with("cuda")     ? DeviceKind::cuda
                             : text.starts_with("vulkan") ? DeviceKind::vulkan
                                                          : DeviceKind::cpu;
  options.placement.gpus.clear();
  if (text == "auto" || text == "cpu" || text == "cuda" || text == "vulkan") return;
  if (!text.starts_with("cuda:") && !text.starts_with("vulkan:")) {
    fail_usage("--device is '{}', but must be auto, cpu, cuda, vulkan, or a GPU for each rank, such as cuda:0,1",
               printable(text));
  }
  for (const std::string& gpu : split(text.substr(text.find(':') + 1), ',')) {
    options.placement.gpus.push_back(parse_number("a GPU of --device", gpu, 0, 1023));
  }
}

std::optional<CodeKind> parse_codes(std::string_view name) {
  if (name == "int4") return CodeKind::int4;
  if (name == "int8") return CodeKind::int8;
  return name == "fp8" ? std::optional(CodeKind::fp8) : std::nullopt;
}

Config parse_json_flag(const std::string& flag, std::string_view text) {
  try {
    return Config::parse(text, flag);
  } catch (const Error& error) {
    throw UsageError(error.what());
  }
}

std::vector<std::string> parse_list_flag(const std::string& flag, const std::vector<std::string>& values) {
  if (values.size() != 1 || !values.front().starts_with('[')) return values;
  std::vector<std::string> items;
  for (const Config& item : parse_json_flag(flag, fmt::format(R"({{"list": {}}})", values.front()))["list"].items()) {
    if (!item.is_text()) fail_usage("{} must list strings", flag);
    items.push_back(item.text());
  }
  if (items.empty() && flag == "--api-key") fail_usage("--api-key lists no key");
  return items;
}

std::vector<std::string> read_key_file(const std::string& path) {
  if (path.empty()) fail_usage("--api-key-file is empty. Name a file, or leave the flag out to serve without a key");
  std::string text;
  try {
    text = read_text_file(path);
  } catch (const Error& error) {
    fail("--api-key-file: {}", error.what());
  }
  std::vector<std::string> keys;
  for (const std::string& line : split(text, '\n')) {
    if (!trim(line).empty()) keys.emplace_back(trim(line));
  }
  if (keys.empty()) fail("--api-key-file: {} holds no key. Write one on each line", printable(path));
  return keys;
}

void require_one_of(std::string_view flag, std::string_view value, const std::vector<std::string_view>& allowed) {
  if (std::ranges::count(allowed, value) == 0) {
    fail_usage("{} is '{}', but nibble supports only {}", flag, printable(value), fmt::join(allowed, ", "));
  }
}

}  // namespace nibble
