#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/hub/files.h"

namespace nibble::hub {

// One model's part of the Hugging Face cache, in the layout of huggingface_hub.
class ModelCache {
 public:
  ModelCache(const std::filesystem::path& cache_folder, const std::string& id);

  // Of the model that a folder of the cache is for, or else empty.
  static std::string id_of(const std::filesystem::path& folder);

  const std::filesystem::path& folder() const { return folder_; }
  const std::filesystem::path& locks() const { return locks_; }
  std::filesystem::path refs() const { return folder_ / "refs"; }
  std::filesystem::path snapshots() const { return folder_ / "snapshots"; }
  std::filesystem::path blobs() const { return folder_ / "blobs"; }
  std::filesystem::path snapshot(const std::string& commit) const { return snapshots() / commit; }
  std::filesystem::path blob(const std::string& etag) const { return blobs() / etag; }
  std::filesystem::path partial_blob(const std::string& etag) const { return blob(etag + ".incomplete"); }
  std::filesystem::path lock(const std::string& etag) const { return locks_ / (etag + ".lock"); }

  // Empty if the revision has never been downloaded.
  std::string commit_of(const std::string& revision) const;
  void remember(const std::string& revision, const std::string& commit) const;

  // A link whose blob has been removed does not count.
  FileNames files(const std::string& commit) const;

  // Those with a snapshot that no branch or tag names any more, the latest to be written first.
  std::vector<std::string> superseded_commits() const;

  void link(const std::string& commit, const std::string& name, const std::string& etag) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace nibble::hub
