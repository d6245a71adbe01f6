#include "checkpoint/hub/inventory.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "base/strings.h"
#include "checkpoint/hub/output_file.h"
#include "checkpoint/hub/repository.h"

namespace nibble::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kShortCommitDigits = 7;

// All but folders. One that cannot be read throws, since what it holds may be in use.
std::vector<fs::directory_entry> files_under(const fs::path& path) {
  if (!fs::exists(path)) return {};
  if (!fs::is_directory(path)) return {fs::directory_entry(path)};
  std::vector<fs::directory_entry> files;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(path)) {
    if (!entry.is_directory()) files.push_back(entry);
  }
  return files;
}

int64_t snapshot_bytes(const fs::path& snapshot) {
  std::set<fs::path> counted;
  int64_t bytes = 0;
  for (const fs::directory_entry& file : files_under(snapshot)) {
    if (file.is_regular_file() && counted.insert(fs::canonical(file)).second) {
      bytes += static_cast<int64_t>(file.file_size());
    }
  }
  return bytes;
}

// Removing a link frees nothing.
int64_t bytes_freed(const std::vector<fs::path>& paths) {
  std::set<fs::path> counted;
  int64_t bytes = 0;
  for (const fs::path& path : paths) {
    for (const fs::directory_entry& file : files_under(path)) {
      if (!file.is_symlink() && file.is_regular_file() && counted.insert(file).second) {
        bytes += static_cast<int64_t>(file.file_size());
      }
    }
  }
  return bytes;
}

std::set<std::string> blobs_of(const ModelCache& cache, const std::string& commit) {
  std::set<std::string> etags;
  for (const fs::directory_entry& file : files_under(cache.snapshot(commit))) {
    if (!file.is_symlink()) continue;
    const std::string etag = fs::read_symlink(file).filename();
    if (std::error_code absent; fs::equivalent(file, cache.blob(etag), absent)) etags.insert(etag);
  }
  return etags;
}

const CachedRevision& find_revision(const std::vector<CachedRevision>& all, const std::string& id,
                                    const std::string& revision) {
  const auto by_ref = [&](const CachedRevision& one) { return std::ranges::count(one.refs, revision) > 0; };
  const auto by_commit = [&](const CachedRevision& one) {
    return revision.size() >= kShortCommitDigits && one.commit.starts_with(revision);
  };
  if (const auto named = std::ranges::find_if(all, by_ref); named != all.end()) return *named;
  if (std::ranges::count_if(all, by_commit) == 1) return *std::ranges::find_if(all, by_commit);
  std::vector<std::string> names(all.size());
  std::ranges::transform(all, names.begin(), &CachedRevision::name);
  fail("the cache has no one revision '{}' of {}. It has: {}", printable(revision), id,
       printable(fmt::format("{}", fmt::join(names, "; "))));
}

}  // namespace

std::string CachedRevision::name() const {
  return refs.empty() ? commit.substr(0, kShortCommitDigits) : fmt::format("{}", fmt::join(refs, ", "));
}

std::vector<std::string> cached_models(const fs::path& cache_folder) {
  std::vector<std::string> ids;
  if (!fs::exists(cache_folder)) return ids;
  for (const fs::directory_entry& entry : fs::directory_iterator(cache_folder)) {
    const std::string id = ModelCache::id_of(entry.path());
    if (is_repository_id(id) && entry.is_directory()) ids.push_back(id);
  }
  std::ranges::sort(ids, {}, lower_case);
  return ids;
}

std::vector<CachedRevision> cached_revisions(const ModelCache& cache) {
  std::vector<CachedRevision> revisions;
  if (!fs::is_directory(cache.snapshots())) return revisions;
  for (const fs::directory_entry& entry : fs::directory_iterator(cache.snapshots())) {
    if (entry.is_directory()) revisions.push_back({.commit = entry.path().filename(), .bytes = snapshot_bytes(entry)});
  }
  for (const fs::directory_entry& file : files_under(cache.refs())) {
    const std::string ref = file.path().lexically_relative(cache.refs());
    const auto named = std::ranges::find(revisions, cache.commit_of(ref), &CachedRevision::commit);
    if (named != revisions.end()) named->refs.insert(std::ranges::upper_bound(named->refs, ref), ref);
  }
  std::ranges::sort(revisions, {}, [](const CachedRevision& one) { return std::pair(one.refs.empty(), one.name()); });
  return revisions;
}

bool has_partial_download(const ModelCache& cache) {
  return std::ranges::any_of(files_under(cache.blobs()), [&](const fs::directory_entry& file) {
    return file.path() == cache.partial_blob(file.path().stem());
  });
}

Removal plan_removal(const fs::path& cache_folder, const std::string& id, const std::string& revision) {
  if (!is_repository_id(id)) fail("{} is not a Hub id. `nibble list` shows those in the cache", printable(id));
  const ModelCache cache(cache_folder, id);
  if (!fs::is_directory(cache.folder())) {
    fail("{} is not in the cache at {}. `nibble list` shows what is", id, cache_folder.string());
  }
  const std::vector<CachedRevision> all = cached_revisions(cache);
  Removal removal{.revisions = revision.empty() ? all : std::vector{find_revision(all, id, revision)}};
  if (removal.revisions.size() == all.size()) {
    // By their own names too, as the model's folder may be a link to another disk.
    removal.paths = {cache.refs(), cache.snapshots(), cache.blobs(), cache.folder()};
  } else {
    const CachedRevision& chosen = removal.revisions.front();
    for (const std::string& ref : chosen.refs) removal.paths.push_back(cache.refs() / ref);
    removal.paths.push_back(cache.snapshot(chosen.commit));
    removal.paths.push_back(cache.folder() / ".no_exist" / chosen.commit);  // huggingface_hub's note of absent files
    std::set<std::string> unused = blobs_of(cache, chosen.commit);
    for (const CachedRevision& other : all) {
      if (other.commit == chosen.commit) continue;
      for (const std::string& etag : blobs_of(cache, other.commit)) unused.erase(etag);
    }
    for (const std::string& etag : unused) removal.paths.push_back(cache.blob(etag));
  }
  removal.bytes = bytes_freed(removal.paths);
  return removal;
}

void remove(const fs::path& cache_folder, const std::string& id, const std::string& revision, const Removal& agreed) {
  const ModelCache cache(cache_folder, id);
  for (const fs::directory_entry& file : files_under(cache.locks())) {
    if (!OutputFile(file).try_lock()) fail("another process is downloading {}. Try again when it has ended", id);
  }
  const Removal now = plan_removal(cache_folder, id, revision);
  if (now.paths != agreed.paths || now.bytes != agreed.bytes) {
    fail("the cache's copy of {} has just changed, so nothing was removed. Try again", id);
  }
  for (const fs::path& path : now.paths) fs::remove_all(path);
}

}  // namespace nibble::hub
