#pragma once

#include <chrono>
#include <filesystem>
#include <string>

namespace nibble::hub {

// What the environment says, under the names and defaults of huggingface_hub.
struct Settings {
  std::string endpoint;  // with no slash at the end
  std::filesystem::path cache_folder;
  std::string token;
  bool offline = false;
  std::chrono::seconds metadata_timeout{};  // both bound a silence, not a whole transfer
  std::chrono::seconds download_timeout{};
  std::string ca_file;
  std::string ca_folder;
  std::string http_proxy;  // libcurl reads the other proxy variables itself
};

// A file of them, or empty for libcurl's own.
std::string trusted_certificates();

// `given`, or if that is empty the one that the environment names.
std::filesystem::path choose_cache_folder(const std::filesystem::path& given);

// `token` and `cache_folder` win over the environment unless they are empty.
Settings read_settings(const std::string& token, const std::filesystem::path& cache_folder);

}  // namespace nibble::hub
