#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "base/requests/memory_budget.h"

namespace nibble {

// Where a request may have the server read from.
struct MediaAccess {
  std::vector<std::string> domains;  // exact host names
  std::filesystem::path folder;      // none if empty
  std::string ca_file;               // in place of libcurl's own
  bool any_domain = false;           // never for a server
};

// The file behind a data:, http(s): or file: URL. An Error says what is wrong with "it".
LeasedText read_image_url(std::string_view url, const MediaAccess& access);

// For a file or a URL that the user at the terminal names, which may be anywhere unless `access` lists domains. It is
// read once, and must be an image.
std::string data_url_of(const std::string& name, MediaAccess access);

}  // namespace nibble
