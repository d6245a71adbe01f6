#include "checkpoint/hub/resolve.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <optional>
#include <system_error>

#include "base/log.h"
#include "checkpoint/hub/download.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

constexpr int kAttemptsToConnect = 3;

// True for a folder, false for a Hub id.
bool is_local(const std::string& model) {
  if (model.empty()) fail("no model was given. Name a folder or a Hub id such as owner/name");
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) return true;
  if (fs::exists(status) && model.ends_with(".gguf")) {
    fail("{} is a GGUF file, which nibble does not read. Give a folder or a Hub id with safetensors", printable(model));
  }
  if (fs::exists(status)) fail("{} is a file. Give the folder that holds it and config.json", printable(model));
  if (hub::is_repository_id(model)) return false;
  if (model.starts_with("http://") || model.starts_with("https://")) {
    fail("{} is a web address. Give the model's Hub id, owner/name", printable(model));
  }
  fail("cannot open the folder {}: {}. It is not a Hub id (owner/name) either", printable(model), error.message());
}

std::string checked_revision(const std::string& revision) {
  if (revision.empty()) return "main";
  if (!hub::stays_inside(revision)) fail_usage("--revision '{}' is not a branch, tag or commit", printable(revision));
  return revision;
}

ModelHeaders temporary_folder() {
  std::string name = fs::temp_directory_path() / "nibble-headers-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("cannot create {}: {}", name, std::generic_category().message(errno));
  const auto remove = [name](void* /*nothing*/) {
    std::error_code ignored;
    fs::remove_all(name, ignored);
  };
  return {.folder = name, .origin = ModelOrigin::hub_headers, .lifetime = std::shared_ptr<void>(nullptr, remove)};
}

// A Hub id, with what the Hub and the cache each know of it.
class HubModel {
 public:
  explicit HubModel(const ModelLocation& location, bool text_only = false)
      : id_(location.model),
        text_only_(text_only),
        revision_(checked_revision(location.revision)),
        http_(hub::read_settings(location.token, location.cache_folder)),
        cache_(http_.settings().cache_folder, id_),
        commit_(cache_.commit_of(revision_)) {
    if (!http_.settings().offline) {
      ask_hub();
    } else if (!cached_whole()) {
      fail("'{}' is not a folder, and {}. HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids a download", id_, cache_gap());
    }
  }

  fs::path download(const Vetting& vet = {}) const {
    if (repository_) {
      if (vet && !cached_whole()) vet(headers());
      (text_only_ ? hub::download_text : hub::download_model)(*repository_, cache_);
      remember_revision();
    }
    return cache_.snapshot(commit_);
  }

  ModelHeaders headers() const {
    if (cached_whole()) return {.folder = cache_.snapshot(commit_), .origin = ModelOrigin::cache};
    if (!repository_) fail("{}", cache_gap());
    ModelHeaders fetched = temporary_folder();
    hub::download_headers(*repository_, fetched.folder);
    fetched.tokenizer_on_hub = repository_->files().contains("tokenizer.json");
    return fetched;
  }

 private:
  void ask_hub() {
    const bool can_fall_back = cached_whole();
    try {
      repository_.emplace(http_, id_, revision_, can_fall_back ? 1 : kAttemptsToConnect);
      commit_ = repository_->commit();
    } catch (const hub::Interruption& error) {
      if (!can_fall_back) fail("'{}' is not a folder, {}, and nibble {}", id_, cache_gap(), error.what());
      log_warning("using the cached copy of {}: {}", id_, error.what());
    } catch (const Error& error) {
      if (!can_fall_back) throw;
      log_warning("using the cached copy of {}: {}", id_, error.what());
    }
  }

  // Without the Hub's list of files, the snapshot is judged by its own index.
  bool cached_whole() const {
    if (commit_.empty()) return false;
    const FileNames present = cache_.files(commit_);
    if (text_only_) return present.contains("tokenizer.json");
    const FileNames& listed = repository_ ? repository_->files() : present;
    const auto all_present = [&](const std::vector<std::string>& names) {
      return std::ranges::all_of(names, [&](const std::string& name) { return present.contains(name); });
    };
    try {
      hub::require_servable(id_, listed);
      return all_present(hub::config_files(listed)) &&
             all_present(hub::weight_files(id_, listed, cache_.snapshot(commit_)));
    } catch (const Error&) {
      return false;
    }
  }

  std::string cache_gap() const {
    return fmt::format("the cache in {} holds {} of its revision '{}'", http_.settings().cache_folder.string(),
                       commit_.empty() || cache_.files(commit_).empty() ? "nothing" : "only part", revision_);
  }

  // Only after the download, so that an interrupted update leaves the older snapshot in use offline.
  void remember_revision() const {
    try {
      cache_.remember(revision_, commit_);
    } catch (const std::runtime_error& error) {
      log_warning("{}", error.what());  // a read-only cache still serves
    }
  }

  std::string id_;
  bool text_only_;
  std::string revision_;
  hub::HttpClient http_;
  hub::ModelCache cache_;
  std::string commit_;
  std::optional<hub::Repository> repository_;  // absent when only the cache can be used
};

template <class Action>
auto with_disk_errors(const ModelLocation& location, const Action& action) {
  try {
    return action();
  } catch (const fs::filesystem_error& error) {
    fail("cannot store {} at {}: {}", location.model, printable(error.path1().string()), error.code().message());
  }
}

}  // namespace

fs::path resolve_model(const ModelLocation& location, const Vetting& vet) {
  if (is_local(location.model)) return location.model;
  return with_disk_errors(location, [&] { return HubModel(location).download(vet); });
}

fs::path resolve_tokenizer(const ModelLocation& location) {
  if (is_local(location.model)) return location.model;
  return with_disk_errors(location, [&] { return HubModel(location, true).download(); });
}

ModelHeaders resolve_headers(const ModelLocation& location) {
  if (is_local(location.model)) return {.folder = location.model};
  return with_disk_errors(location, [&] { return HubModel(location).headers(); });
}

}  // namespace nibble
