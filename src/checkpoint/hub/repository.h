#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "checkpoint/hub/files.h"
#include "checkpoint/hub/http.h"

namespace nibble::hub {

// "name" or "owner/name", by the Hub's rules.
bool is_repository_id(std::string_view text);

bool is_hex(std::string_view text, size_t digits);

inline constexpr size_t kSha1Digits = 40;
inline constexpr size_t kSha256Digits = 64;

struct RemoteFile {
  std::string name;
  std::string etag;  // names the blob: a SHA-256, a git SHA-1, or whatever a mirror uses instead
  int64_t size = 0;
};

// A model on the Hub, pinned to the commit that its revision names now.
class Repository {
 public:
  Repository(HttpClient& http, std::string id, std::string revision, int attempts);

  HttpClient& http() const { return http_; }
  const std::string& id() const { return id_; }
  const std::string& commit() const { return commit_; }
  const FileNames& files() const { return files_; }

  RemoteFile describe(const std::string& name) const;

  // As HttpClient::get_range.
  int64_t read(const std::string& name, int64_t begin, int64_t end, HttpClient::Sink sink) const;

 private:
  void read_listing(const std::string& text);
  std::string file_url(const std::string& name) const;
  [[noreturn]] void explain(const Refusal& refusal, const std::string& file) const;

  HttpClient& http_;
  std::string id_;
  std::string revision_;
  std::string commit_;
  FileNames files_;
};

}  // namespace nibble::hub
