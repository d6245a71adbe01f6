#include "checkpoint/hub/cache.h"

#include <algorithm>
#include <functional>
#include <random>
#include <set>
#include <system_error>

#include "base/os/text_file.h"
#include "base/strings.h"
#include "checkpoint/hub/output_file.h"
#include "checkpoint/hub/repository.h"

namespace nibble::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kModelPrefix = "models--";

std::string folder_name(const std::string& id) { return std::string(kModelPrefix) + replace_all(id, "/", "--"); }

// Others read the cache while we write it, so each entry is made under this name and then renamed. Containers that
// share a cache can have the same process ids.
fs::path draft_of(const fs::path& path) {
  return fmt::format("{}.{:08x}.incomplete", path.string(), std::random_device()());
}

}  // namespace

ModelCache::ModelCache(const fs::path& cache_folder, const std::string& id)
    : folder_(fs::absolute(cache_folder) / folder_name(id)),
      locks_(fs::absolute(cache_folder) / ".locks" / folder_name(id)) {}

std::string ModelCache::id_of(const fs::path& folder) {
  const std::string name = folder.filename();
  return name.starts_with(kModelPrefix) ? replace_all(name.substr(kModelPrefix.size()), "--", "/") : "";
}

std::string ModelCache::commit_of(const std::string& revision) const {
  if (is_hex(revision, kSha1Digits)) return revision;
  const fs::path file = refs() / revision;
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) return "";
  const std::string commit = read_text_file(file).substr(0, kSha1Digits);
  return is_hex(commit, kSha1Digits) ? commit : "";
}

void ModelCache::remember(const std::string& revision, const std::string& commit) const {
  if (commit_of(revision) == commit) return;
  const fs::path file = refs() / revision;
  OutputFile draft(draft_of(file));
  draft.append(commit);
  fs::rename(draft.path(), file);
}

FileNames ModelCache::files(const std::string& commit) const {
  const fs::path root = snapshot(commit);
  FileNames names;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root, ignored)) {
    if (entry.is_regular_file(ignored)) names.insert(entry.path().lexically_relative(root));
  }
  return names;
}

std::vector<std::string> ModelCache::superseded_commits() const {
  std::error_code ignored;
  std::set<std::string> current;
  for (const fs::directory_entry& ref : fs::recursive_directory_iterator(refs(), ignored)) {
    current.insert(commit_of(ref.path().lexically_relative(refs())));
  }
  std::vector<std::string> commits;
  for (const fs::directory_entry& entry : fs::directory_iterator(snapshots(), ignored)) {
    if (!current.contains(entry.path().filename())) commits.push_back(entry.path().filename());
  }
  std::ranges::sort(commits, std::greater(),
                    [&](const std::string& commit) { return fs::last_write_time(snapshot(commit), ignored); });
  return commits;
}

void ModelCache::link(const std::string& commit, const std::string& name, const std::string& etag) const {
  const fs::path file = snapshot(commit) / name;
  const fs::path draft = draft_of(file);
  fs::create_directories(file.parent_path());
  std::error_code no_links;
  fs::create_symlink(blob(etag).lexically_relative(file.parent_path()), draft, no_links);
  if (no_links) fs::rename(blob(etag), draft);
  fs::rename(draft, file);
}

}  // namespace nibble::hub
