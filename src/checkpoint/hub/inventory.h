#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/hub/cache.h"

// What the Hugging Face cache holds, and how to take it out. None of this asks the Hub.
namespace nibble::hub {

struct CachedRevision {
  std::string commit;
  std::vector<std::string> refs;  // the branches and tags that name it
  int64_t bytes = 0;              // with those that other revisions share

  // Its refs, or else the start of its commit.
  std::string name() const;
};

// Hub ids, in order. Data sets and spaces are left out.
std::vector<std::string> cached_models(const std::filesystem::path& cache_folder);
std::vector<CachedRevision> cached_revisions(const ModelCache& cache);

bool has_partial_download(const ModelCache& cache);

struct Removal {
  std::vector<CachedRevision> revisions;
  std::vector<std::filesystem::path> paths;  // in an order that leaves a sound cache at every point
  int64_t bytes = 0;                         // that it frees
};

// `revision` is a ref, a commit or the start of one. If it is empty, or the only one, all of the model goes.
Removal plan_removal(const std::filesystem::path& cache_folder, const std::string& id, const std::string& revision);
// Throws if a download is in progress, or has changed what would go.
void remove(const std::filesystem::path& cache_folder, const std::string& id, const std::string& revision,
            const Removal& agreed);

}  // namespace nibble::hub
