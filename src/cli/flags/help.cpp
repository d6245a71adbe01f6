#include "cli/flags/help.h"

#include <fmt/format.h>

#include <utility>

namespace nibble {
namespace {

constexpr size_t kNameColumnWidth = 42;

std::string help_line(const std::string& name, std::string_view help) {
  if (name.size() < kNameColumnWidth) return fmt::format("  {:{}}{}\n", name, kNameColumnWidth, help);
  return fmt::format("  {}\n{}", name, help_line("", help));
}

}  // namespace

std::string describe_flags(std::string_view command, const Flags& flags) {
  std::string usage = fmt::format("Usage: nibble {} [flags]", command);
  std::string lines = flags.positionals().empty() ? "" : "\nArguments:\n";
  for (const Positional& positional : flags.positionals()) {
    usage += positional.required ? " " + positional.name : " [" + positional.name + "]";
    lines += help_line(positional.name, positional.help);
  }
  std::string_view group;
  for (const Flag& flag : flags.all()) {
    if (flag.help.empty()) continue;
    if (std::exchange(group, flag.group) != flag.group) lines += fmt::format("\n{}:\n", group);
    lines += help_line(flag.name + " " + flag.kind, flag.help);
  }
  return usage + "\n" + lines;
}

}  // namespace nibble
