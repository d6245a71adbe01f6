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

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  std::filesystem::path blob(const std::string& etag) const { return folder_ / "blobs" / etag; }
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
