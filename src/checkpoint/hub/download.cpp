#include "checkpoint/hub/download.h"

#include <openssl/evp.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <system_error>

#include "base/log/log.h"
#include "base/log/progress_bar.h"
#include "base/numbers.h"
#include "checkpoint/hub/output_file.h"

namespace nibble::hub {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLengthBytes = 8;               // a safetensors file starts with the length of its header
constexpr int64_t kFirstRange = 256 << 10;        // holds most headers whole
constexpr int64_t kMaxMetadataBytes = 512 << 20;  // a header or a config

// Checks content against the kind of hash that its ETag is. Any other ETag leaves only the size to check.
class Verifier {
 public:
  explicit Verifier(const RemoteFile& file) : file_(file), git_(is_hex(file.etag, kSha1Digits)) {
    EVP_DigestInit_ex(context_.get(), git_ ? EVP_sha1() : EVP_sha256(), nullptr);
    if (git_) add(fmt::format("blob {}", file.size) + '\0');
  }

  void add(std::string_view bytes) { EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()); }

  // Only what it held when it was opened, as another writer may have added more.
  void add_file(const OutputFile& file) {
    std::ifstream stream(file.path(), std::ios::binary);
    std::string piece(size_t{1} << 20, '\0');
    for (int64_t left = file.size(); stream.read(piece.data(), std::min(left, std::ssize(piece))).gcount() > 0;
         left -= stream.gcount()) {
      add(std::string_view(piece).substr(0, stream.gcount()));
    }
  }

  bool matches() {
    std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
    unsigned size = 0;
    EVP_DigestFinal_ex(context_.get(), digest.data(), &size);
    std::string hex;
    for (unsigned i = 0; i < size; ++i) hex += fmt::format("{:02x}", digest[i]);
    return hex == file_.etag || (!git_ && !is_hex(file_.etag, kSha256Digits));
  }

 private:
  const RemoteFile& file_;
  bool git_;
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

int64_t size_or_zero(const fs::path& path) {
  std::error_code absent;
  const uintmax_t size = fs::file_size(path, absent);
  return absent ? 0 : static_cast<int64_t>(size);
}

bool has_blob(const ModelCache& cache, const RemoteFile& file) {
  return fs::exists(cache.blob(file.etag)) && size_or_zero(cache.blob(file.etag)) == file.size;
}

int64_t bytes_to_fetch(const ModelCache& cache, const RemoteFile& file) {
  return has_blob(cache, file) ? 0 : std::max<int64_t>(file.size - size_or_zero(cache.partial_blob(file.etag)), 0);
}

void require_room(const ModelCache& cache, const std::string& id, int64_t bytes) {
  fs::path folder = cache.folder();
  std::error_code unknown;
  while (!fs::exists(folder, unknown) && folder.has_relative_path()) folder = folder.parent_path();
  const fs::space_info space = fs::space(folder, unknown);
  // Some mounts of object stores report a capacity of zero.
  if (unknown || space.capacity == 0 || space.available >= static_cast<uintmax_t>(bytes)) return;
  fail("{} needs {} more in {}, but the disk has {} free. Make room, or set HF_HOME to a folder on another disk", id,
       format_bytes(bytes), cache.folder().parent_path().string(), format_bytes(static_cast<int64_t>(space.available)));
}

std::unique_ptr<OutputFile> lock_blob(const Repository& repository, const ModelCache& cache, const RemoteFile& file) {
  constexpr int kPollsBeforeNotice = 10;
  for (int polls = 0;; ++polls) {
    auto lock = std::make_unique<OutputFile>(cache.lock(file.etag));
    if (lock->try_lock()) return lock;
    if (polls == kPollsBeforeNotice) log_info("waiting for another process that is downloading {}", file.name);
    repository.http().pause(std::chrono::milliseconds(100));
  }
}

// Appends what `partial` lacks, and says whether the whole is right.
bool complete(const Repository& repository, const RemoteFile& file, OutputFile& partial, ProgressBar& progress) {
  Verifier verifier(file);
  verifier.add_file(partial);
  if (partial.size() < file.size) {
    repository.read(file.name, partial.size(), file.size, [&](std::string_view bytes) {
      partial.append(bytes);
      verifier.add(bytes);
      progress.advance(std::ssize(bytes));
    });
  }
  return partial.size() == file.size && verifier.matches();
}

// Where flock does nothing, several writers share the partial file, and put the same bytes in the same places. So none
// may shorten it, and each moves or removes a name only while that still stands for the file that it checked.
void download_blob(const Repository& repository, const ModelCache& cache, const RemoteFile& file,
                   ProgressBar& progress) {
  constexpr int kMaxAttempts = 2;
  const fs::path blob = cache.blob(file.etag);
  for (int attempt = 1; !has_blob(cache, file); ++attempt) {
    if (attempt > kMaxAttempts) {
      fail("{} of {} arrived damaged twice: it does not match the hash {}. Check any proxy or mirror on the way",
           printable(file.name), repository.id(), file.etag);
    }
    OutputFile partial(cache.partial_blob(file.etag));
    std::error_code error;
    if (complete(repository, file, partial, progress)) {
      partial.sync();
      if (partial.is_at(partial.path())) fs::rename(partial.path(), blob, error);
    } else {
      log_warning("{} does not match its hash", file.name);
      for (const fs::path& name : {partial.path(), blob}) {
        if (partial.is_at(name)) fs::remove(name, error);
      }
    }
    if (error && error != std::errc::no_such_file_or_directory) throw fs::filesystem_error("", blob, error);
  }
}

void download_files(const Repository& repository, const ModelCache& cache, std::vector<std::string> names,
                    std::string_view kind) {
  const FileNames present = cache.files(repository.commit());
  std::erase_if(names, [&](const std::string& name) { return present.contains(name); });
  if (names.empty()) return;

  std::vector<RemoteFile> files(names.size());
  repository.http().in_parallel(names.size(), [&](size_t i) { files[i] = repository.describe(names[i]); });
  int64_t total = 0;
  for (const RemoteFile& file : files) total += bytes_to_fetch(cache, file);
  require_room(cache, repository.id(), total);

  ProgressBar progress(fmt::format("downloading the {} of {}", kind, repository.id()), total, format_bytes);
  repository.http().in_parallel(files.size(), [&](size_t i) {
    const auto lock = lock_blob(repository, cache, files[i]);
    if (fs::exists(cache.snapshot(repository.commit()) / files[i].name)) return;
    download_blob(repository, cache, files[i], progress);
    cache.link(repository.commit(), files[i].name, files[i].etag);
  });
}

void download_config(const Repository& repository, const std::string& name, const fs::path& folder) {
  std::string content;
  repository.read(name, 0, kToTheEnd, [&](std::string_view bytes) {
    if (std::ssize(content.append(bytes)) > kMaxMetadataBytes) {
      fail("{} of {} is larger than {}", printable(name), repository.id(), format_bytes(kMaxMetadataBytes));
    }
  });
  OutputFile(folder / name).append(content);
}

void download_header(const Repository& repository, const std::string& name, const fs::path& folder) {
  std::string start;
  const auto append = [&](std::string_view bytes) { start += bytes; };
  int64_t size = repository.read(name, 0, kFirstRange, append);
  if (size < 0) size = repository.describe(name).size;
  // A length that cannot be right is left for the reader to refuse, as it would in the whole file.
  const int64_t length = std::ssize(start) >= kLengthBytes ? load_unaligned<int64_t>(start.data()) : 0;
  if (length > std::ssize(start) - kLengthBytes && length <= std::min(size - kLengthBytes, kMaxMetadataBytes)) {
    repository.read(name, std::ssize(start), kLengthBytes + length, append);
  }
  OutputFile file(folder / name);
  file.append(start);
  file.resize(size);
}

}  // namespace

void download_text(const Repository& repository, const ModelCache& cache) {
  std::vector<std::string> small = config_files(repository.files());
  for (const std::string& name : vocabulary_files(repository.files())) small.push_back(name);
  download_files(repository, cache, small, "configs and tokenizer");
}

void download_model(const Repository& repository, const ModelCache& cache) {
  require_servable(repository.id(), repository.files());
  download_text(repository, cache);  // first, so a snapshot that has its weights has the rest too
  const fs::path snapshot = cache.snapshot(repository.commit());
  download_files(repository, cache, weight_files(repository.id(), repository.files(), snapshot), "weights");
}

void download_companions(const Repository& repository, const ModelCache& cache) {
  download_files(repository, cache, companion_files(repository.files()), "licence and other files");
}

void download_headers(const Repository& repository, const fs::path& folder) {
  require_servable(repository.id(), repository.files());
  const std::vector<std::string> configs = config_files(repository.files());
  repository.http().in_parallel(configs.size(), [&](size_t i) { download_config(repository, configs[i], folder); });
  const std::vector<std::string> shards = weight_files(repository.id(), repository.files(), folder);
  repository.http().in_parallel(shards.size(), [&](size_t i) { download_header(repository, shards[i], folder); });
}

void download_adapter(const Repository& repository, const ModelCache& cache) {
  require_adapter(repository.id(), repository.files());
  download_files(repository, cache, {kAdapterConfig, kAdapterWeights}, "adapter");
}

void download_adapter_headers(const Repository& repository, const fs::path& folder) {
  require_adapter(repository.id(), repository.files());
  download_config(repository, kAdapterConfig, folder);
  download_header(repository, kAdapterWeights, folder);
}

}  // namespace nibble::hub
