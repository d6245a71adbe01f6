#pragma once

#include <ctime>
#include <optional>
#include <string>

#include "base/json.h"

// Values written as Python writes them, since that is what models saw in training.
namespace nibble {

struct DumpOptions {
  bool ensure_ascii = false;
  bool sort_keys = false;
  std::optional<std::string> indent;
  std::string item_separator = ", ";
  std::string key_separator = ": ";
};

// From the keyword arguments of json.dumps.
DumpOptions read_dump_options(const Json& keywords);

std::string python_dumps(const Json& value, const DumpOptions& options = {});
std::string python_repr(const Json& value);
// In local time.
std::string python_strftime(const std::string& format, std::time_t time);

}  // namespace nibble
