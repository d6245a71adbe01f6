#include "checkpoint/hub/resolve.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <optional>
#include <regex>
#include <system_error>

#include "base/log/log.h"
#include "base/strings.h"
#include "checkpoint/hub/download.h"

namespace nibble {
namespace {

namespace fs = std::filesystem;

constexpr int kAttemptsToConnect = 3;
constexpr size_t kMaxAddressBytes = 1024;  // std::regex recurses for each letter

// A Hub id as browsers, Ollama and llama.cpp spell it: behind a host, or before a tag or a revision.
void refuse_other_spellings(const std::string& model) {
  std::smatch parts;
  static const std::regex kSpelling(R"((hf://|(?:https?://)?(?:www\.)?(?:hf\.co|huggingface\.co)/)?)"
                                    R"(([\w.-]+/[\w.-]+)(?:([:@/?#])(.*))?)");
  if (model.size() > kMaxAddressBytes || !std::regex_match(model, parts, kSpelling)) return;
  if (parts[3] == ":") {
    fail(
        "{} picks a GGUF file by its tag, and nibble does not read GGUF. Give the Hub id, owner/name, of the "
        "checkpoint that it was made from",
        printable(model));
  }
  if (parts[3] == "@") fail("{} holds a revision. Give the Hub id, {}, and --revision", printable(model), parts.str(2));
  if (parts[1].matched) fail("{} is a web address. Give the model's Hub id, {}", printable(model), parts.str(2));
}

// True for a folder, false for a Hub id.
bool is_local(const std::string& model) {
  if (model.empty()) fail("no model was given. Name a folder or a Hub id such as owner/name");
  std::error_code error;
  const fs::file_status status = fs::status(model, error);
  if (fs::is_directory(status)) return true;
  if (fs::exists(status) && model.ends_with(".gguf")) {
    fail("{} is a GGUF file, which nibble does not read. Give a folder or a Hub id with safetensors", printable(model));
  }
  if (fs::exists(status)) fail("{} is a file. Give the folder that holds it and its config", printable(model));
  if (hub::is_repository_id(model)) return false;
  refuse_other_spellings(model);
  if (contains(model, "://")) {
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
        with_companions_(location.with_companions),
        is_adapter_(location.is_adapter),
        may_be_adapter_(location.may_be_adapter),
        revision_(checked_revision(location.revision)),
        http_(hub::read_settings(location.token, location.cache_folder)),
        cache_(http_.settings().cache_folder, id_),
        commit_(cache_.commit_of(revision_)) {
    if (may_be_adapter_ && !commit_.empty()) is_adapter_ = holds_only_adapter(cache_.files(commit_));
    if (!http_.settings().offline) {
      ask_hub();
    } else if (const std::string cached = cached_commit(); !cached.empty()) {
      use_cache(cached);
    } else {
      fail("'{}' is not a folder, and {}. HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids a download", id_, cache_gap());
    }
  }

  fs::path download(const Vetting& vet = {}) {
    if (vet && !cached_whole(commit_)) {
      const ModelHeaders fetched = headers();
      if (fetched.origin == ModelOrigin::hub_headers) vet(fetched);
    }
    if (repository_) {
      or_else_cached([&] {
        const auto download_weights = is_adapter_ ? hub::download_adapter : hub::download_model;
        (text_only_ ? hub::download_text : download_weights)(*repository_, cache_);
        if (with_companions_) hub::download_companions(*repository_, cache_);
        remember_revision();
      });
    }
    return cache_.snapshot(commit_);
  }

  ModelHeaders headers() {
    ModelHeaders headers{.origin = ModelOrigin::cache};
    if (!cached_whole(commit_)) {
      if (!repository_) fail("{}", cache_gap());
      or_else_cached([&] {
        ModelHeaders fetched = temporary_folder();
        (is_adapter_ ? hub::download_adapter_headers : hub::download_headers)(*repository_, fetched.folder);
        fetched.tokenizer_on_hub = !hub::tokenizer_file(repository_->files()).empty();
        headers = std::move(fetched);
      });
    }
    if (headers.origin == ModelOrigin::cache) headers.folder = cache_.snapshot(commit_);
    return headers;
  }

 private:
  void ask_hub() {
    try {
      or_else_cached([&] {
        repository_.emplace(http_, id_, revision_, cached_commit().empty() ? kAttemptsToConnect : 1);
        commit_ = repository_->commit();
        if (may_be_adapter_) is_adapter_ = holds_only_adapter(repository_->files());
      });
    } catch (const hub::Interruption& error) {
      fail("'{}' is not a folder, {}, and nibble {}", id_, cache_gap(), error.what());
    }
  }

  // Any commit, even to the README, needs the Hub's files and not only its listing, which a gate leaves open.
  template <class Action>
  void or_else_cached(const Action& action) {
    try {
      action();
    } catch (const Error& error) {
      repository_.reset();
      const std::string cached = cached_commit();
      if (cached.empty()) throw;
      log_warning("using the cached copy of {}: {}", id_, error.what());
      use_cache(cached);
    }
  }

  void use_cache(const std::string& commit) {
    if (commit != commit_) {
      log_warning("the cache holds only part of {} at commit {}, so its earlier commit {} is used", id_, commit_,
                  commit);
    }
    commit_ = commit;
  }

  // The whole snapshot that stands for the revision, or empty. Whoever fetches one file of a new commit moves the
  // branch to it, so an earlier snapshot stands in unless the new one shows that the model has changed.
  std::string cached_commit() const {
    std::string named = cache_.commit_of(revision_);
    if (named.empty() || cached_whole(named)) return named;
    if (named == revision_) return "";
    for (const std::string& earlier : cache_.superseded_commits()) {
      if (cached_whole(earlier) && holds_all_of(earlier, named)) return earlier;
    }
    return "";
  }

  bool holds_all_of(const std::string& commit, const std::string& other) const {
    return std::ranges::all_of(hub::served_files(cache_.files(other)), [&](const std::string& name) {
      std::error_code absent;
      return fs::equivalent(cache_.snapshot(commit) / name, cache_.snapshot(other) / name, absent);
    });
  }

  // Without the Hub's list of files, the snapshot is judged by its own index.
  bool cached_whole(const std::string& commit) const {
    const FileNames present = cache_.files(commit);
    if (text_only_) return !hub::tokenizer_file(present).empty();
    if (is_adapter_) return present.contains(kAdapterConfig) && present.contains(kAdapterWeights);
    const FileNames& listed = repository_ ? repository_->files() : present;
    const auto all_present = [&](const std::vector<std::string>& names) {
      return std::ranges::all_of(names, [&](const std::string& name) { return present.contains(name); });
    };
    try {
      hub::require_servable(id_, listed);
      return all_present(hub::config_files(listed)) &&
             all_present(hub::weight_files(id_, listed, cache_.snapshot(commit)));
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
    if (text_only_ && !cached_commit().empty()) return;  // it may name the weights that are in use
    try {
      cache_.remember(revision_, commit_);
    } catch (const std::runtime_error& error) {
      log_warning("{}", error.what());  // a read-only cache still serves
    }
  }

  std::string id_;
  bool text_only_;
  bool with_companions_;
  bool is_adapter_;
  bool may_be_adapter_;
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
