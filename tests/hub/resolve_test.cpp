#include "checkpoint/hub/resolve.h"

#include <gtest/gtest.h>
#include <pwd.h>
#include <sys/stat.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <set>

#include "base/numbers.h"
#include "base/os/mapped_file.h"
#include "checkpoint/hub/settings.h"
#include "hub/mock_hub.h"
#include "support/errors.h"
#include "support/files.h"

namespace nibble::testing {
namespace {

namespace fs = std::filesystem;

using Names = std::set<std::string>;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kFirst = "model-1.safetensors";
constexpr const char* kSecond = "part two/model#2.safetensors";

std::string shard(int64_t header_bytes, int64_t value_bytes) {
  std::string bytes(8, '\0');
  std::memcpy(bytes.data(), &header_bytes, 8);
  bytes += "{" + std::string(header_bytes - 2, ' ') + "}";
  for (int64_t i = 0; i < value_bytes; ++i) bytes += static_cast<char>(mix_bits(i));
  return bytes;
}

std::string read(const fs::path& path) { return std::string(MappedFile(path).text()); }

Names names_in(const fs::path& folder) {
  Names names;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_directory()) names.insert(entry.path().lexically_relative(folder));
  }
  return names;
}

bool gets_first_shard(const HttpRequest& request) {
  return request.method == "GET" && request.target.starts_with("/stored/") && request.target.ends_with(kFirst);
}

class Hub : public ::testing::Test {
 public:
  Hub() {
    for (const char* name :
         {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH",
          "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "XDG_CACHE_HOME", "http_proxy",
          "HTTP_PROXY", "all_proxy", "ALL_PROXY", "no_proxy", "NO_PROXY"}) {
      unsetenv(name);
    }
    setenv("HF_HOME", home.path().c_str(), 1);
    setenv("HF_ENDPOINT", (hub.api.url() + "/").c_str(), 1);
    hub.files = {{"config.json", "{}"},
                 {"tokenizer.json", "tokens"},
                 {"chat_template.jinja", ""},
                 {kIndex, fmt::format(R"({{"weight_map": {{"a": "{0}", "b": "{1}", "c": "{0}"}}}})", kFirst, kSecond)},
                 {kFirst, shard(100, 50'000)},
                 {kSecond, shard(200, 1000)},
                 {"vocab.json", "older"},
                 {"consolidated.safetensors", "twin"},
                 {"consolidated.safetensors.index.json", R"({"weight_map": {"a": "consolidated.safetensors"}})"},
                 {"params.json", "{}"},
                 {"tiktoken.model", "ranks"},
                 {"pytorch_model.bin", "pickle"},
                 {"modeling.py", "code"}};
  }

  static fs::path resolve(const std::string& revision = "main") {
    return resolve_model({.model = "owner/model", .revision = revision});
  }

  static ::testing::AssertionResult refused_with(std::initializer_list<std::string_view> fragments) {
    return fails_with([] { resolve(); }, fragments);
  }

  fs::path cache() const { return home.path() / "hub/models--owner--model"; }
  std::string partial_name() const { return "hub/models--owner--model/blobs/" + hub.etag(kFirst) + ".incomplete"; }

  void expect_whole(const fs::path& folder) const {
    const Names needed = {"config.json", "tokenizer.json", "chat_template.jinja", kIndex, kFirst, kSecond};
    ASSERT_EQ(names_in(folder), needed);
    for (const std::string& name : needed) EXPECT_TRUE(read(folder / name) == hub.files.at(name)) << name;
  }

  void refuse_all(int status, const std::string& code, const std::string& under = "/") {
    hub.tamper = [=](const HttpRequest& request, HttpResponse& response) {
      if (request.target.starts_with(under)) response = {.status = status, .headers = {{"X-Error-Code", code}}};
    };
  }

  // The Range headers of the requests for the first shard's content.
  std::vector<std::string> ranges() {
    std::vector<std::string> found;
    for (HttpRequest& request : hub.storage.take_requests()) {
      if (gets_first_shard(request)) found.push_back(request.headers["range"]);
    }
    return found;
  }

  TempFolder home;
  MockHub hub;
};

TEST_F(Hub, ATiktokenModelStandsInForTokenizerJson) {
  hub.files.erase("tokenizer.json");
  EXPECT_TRUE(resolve_headers({.model = "owner/model"}).tokenizer_on_hub);
  const fs::path folder = resolve_tokenizer({.model = "owner/model"});
  EXPECT_EQ(names_in(folder), (Names{"config.json", "tiktoken.model", "chat_template.jinja", kIndex}));
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(resolve_tokenizer({.model = "owner/model"}), folder);
}

TEST_F(Hub, AnAdapterIsItsTwoFiles) {
  const ModelLocation location{.model = "owner/model", .is_adapter = true};
  EXPECT_TRUE(fails_with([&] { resolve_model(location); }, {"no adapter_config.json"}));
  const Names needed = {"adapter_config.json", "adapter_model.safetensors"};
  for (const std::string& name : needed) hub.files[name] = shard(100, 300'000);
  const ModelHeaders headers = resolve_headers(location);
  EXPECT_EQ(headers.origin, ModelOrigin::hub_headers);
  EXPECT_EQ(names_in(headers.folder), needed);
  const fs::path folder = resolve_model(location);
  ASSERT_EQ(names_in(folder), needed);
  for (const std::string& name : needed) EXPECT_TRUE(read(folder / name) == hub.files.at(name)) << name;
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(resolve_model(location), folder);
}

TEST_F(Hub, ATokenizerComesWithoutItsWeights) {
  const fs::path folder = resolve_tokenizer({.model = "owner/model"});
  EXPECT_EQ(names_in(folder), (Names{"config.json", "tokenizer.json", "chat_template.jinja", kIndex}));
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(resolve_tokenizer({.model = "owner/model"}), folder);
  EXPECT_TRUE(refused_with({"only part"}));
}

TEST_F(Hub, DownloadsWhatServingNeedsInTheSharedLayout) {
  const fs::path folder = resolve();
  EXPECT_EQ(folder, cache() / "snapshots" / hub.commit);
  expect_whole(folder);
  EXPECT_EQ(read(cache() / "refs/main"), hub.commit);
  // What `git hash-object` gives for "{}".
  EXPECT_EQ(fs::read_symlink(folder / "config.json"), "../../blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b");
  EXPECT_EQ(fs::read_symlink(folder / kSecond), "../../../blobs/" + hub.etag(kSecond));
  EXPECT_TRUE(fs::exists(home.path() / "hub/.locks/models--owner--model" / (hub.etag(kFirst) + ".lock")));
  EXPECT_EQ(names_in(cache() / "blobs").size(), 6U);
}

TEST_F(Hub, WorksWithAMirrorThatDoesNotRedirect) {
  hub.redirects = false;
  expect_whole(resolve());
  EXPECT_TRUE(fs::exists(cache() / "blobs" / hub.etag(kFirst)));
}

TEST_F(Hub, ChoosesWeightsWithoutAUsableIndex) {
  hub.files["model.safetensors"] = shard(10, 10);
  hub.files.erase(kSecond);
  EXPECT_TRUE(names_in(resolve()).contains("model.safetensors"));

  hub.commit = std::string(40, 'b');
  hub.files = {{"config.json", "{}"},
               {"gptq_model-4bit.safetensors", "w"},
               {"._gptq_model-4bit.safetensors", "fork"},
               {"onnx/a.safetensors", "x"},
               {"vocab.json", "v"}};
  EXPECT_EQ(names_in(resolve()), (Names{"config.json", "gptq_model-4bit.safetensors", "vocab.json"}));
}

TEST_F(Hub, AWarmStartIsOneRequestAndAnUpdateFetchesOnlyWhatChanged) {
  resolve();
  hub.api.take_requests();
  hub.storage.take_requests();
  resolve();
  EXPECT_EQ(hub.api.take_requests().size(), 1U);

  hub.commit = std::string(40, 'b');
  hub.files["config.json"] = "{ }";
  expect_whole(resolve());
  EXPECT_TRUE(hub.storage.take_requests().empty());
  EXPECT_EQ(read(cache() / "refs/main"), hub.commit);
}

TEST_F(Hub, RestoresARemovedBlob) {
  resolve();
  fs::remove(cache() / "blobs" / hub.etag(kFirst));
  expect_whole(resolve());
}

TEST_F(Hub, HonoursTheRevision) {
  resolve("refs/pr/1");
  EXPECT_EQ(hub.api.take_requests().front().target, "/api/models/owner/model/revision/refs%2Fpr%2F1");
  resolve(hub.commit);
  EXPECT_EQ(names_in(cache() / "refs"), Names{"refs/pr/1"});
  EXPECT_TRUE(fails_with([] { resolve("../up"); }, {"--revision", "../up"}));
}

TEST_F(Hub, FindsTheCacheAsOtherClientsDo) {
  const auto cache_of = [](const fs::path& snapshot) { return snapshot.parent_path().parent_path().parent_path(); };
  setenv("HOME", home.path().c_str(), 1);
  unsetenv("HF_HOME");
  EXPECT_EQ(cache_of(resolve()), home.path() / ".cache/huggingface/hub");
  setenv("XDG_CACHE_HOME", (home.path() / "xdg").c_str(), 1);
  EXPECT_EQ(cache_of(resolve()), home.path() / "xdg/huggingface/hub");
  setenv("HF_HUB_CACHE", "~/models", 1);
  EXPECT_EQ(cache_of(resolve()), home.path() / "models");
  setenv("VOLUME", home.path().c_str(), 1);
  setenv("HF_HUB_CACHE", "$VOLUME/${NOT_SET}/$", 1);
  EXPECT_EQ(cache_of(resolve()), home.path() / "${NOT_SET}/$");
  unsetenv("HF_HUB_CACHE");
  setenv("HF_HOME", "${VOLUME}/hf", 1);
  EXPECT_EQ(cache_of(resolve()), home.path() / "hf/hub");
  setenv("HF_HOME", "~root/hf", 1);
  EXPECT_EQ(hub::read_settings("unused", "").cache_folder, fs::path(getpwnam("root")->pw_dir) / "hf/hub");
  EXPECT_EQ(cache_of(resolve_model({.model = "owner/model", .token = "unused", .cache_folder = home.path() / "flag"})),
            home.path() / "flag");
}

TEST_F(Hub, SendsTheTokenToTheEndpointAlone) {
  home.write("token", "hf_stored\r\n");
  resolve();
  for (HttpRequest& request : hub.api.take_requests()) EXPECT_EQ(request.headers["authorization"], "Bearer hf_stored");
  const std::vector<HttpRequest> elsewhere = hub.storage.take_requests();
  ASSERT_EQ(elsewhere.size(), 2U);
  for (const HttpRequest& request : elsewhere) EXPECT_FALSE(request.headers.contains("authorization"));

  setenv("HF_TOKEN", "hf_variable", 1);
  resolve();
  EXPECT_EQ(hub.api.take_requests().front().headers["authorization"], "Bearer hf_variable");
  resolve_model({.model = "owner/model", .token = "hf_flag"});
  EXPECT_EQ(hub.api.take_requests().front().headers["authorization"], "Bearer hf_flag");
  setenv("HF_TOKEN", "two\nlines", 1);
  EXPECT_TRUE(refused_with({"token", "line break"}));
}

TEST_F(Hub, GoesThroughAProxy) {
  hub.redirects = false;
  setenv("HF_ENDPOINT", hub.storage.url().c_str(), 1);
  setenv("HTTP_PROXY", hub.api.url().c_str(), 1);
  expect_whole(resolve());
  EXPECT_TRUE(hub.api.take_requests().front().target.starts_with(hub.storage.url()));
  EXPECT_TRUE(hub.storage.take_requests().empty());
}

TEST_F(Hub, ResumesAnEarlierDownload) {
  home.write(partial_name(), hub.files[kFirst].substr(0, 20'000));
  expect_whole(resolve());
  EXPECT_EQ(ranges(), std::vector<std::string>{"bytes=20000-50107"});
  EXPECT_FALSE(fs::exists(home.path() / partial_name()));
}

TEST_F(Hub, ResumesWhenTheServerIgnoresRanges) {
  hub.honours_ranges = false;
  home.write(partial_name(), hub.files[kFirst].substr(0, 20'000));
  expect_whole(resolve());
  EXPECT_EQ(ranges().size(), 1U);
}

TEST_F(Hub, OutlastsDroppedConnectionsAndBusyServers) {
  std::atomic<int> attempts = 0;
  hub.tamper = [&](const HttpRequest& request, HttpResponse& response) {
    if (!gets_first_shard(request)) return;
    if (++attempts == 1) response = {.status = 503, .body = "busy"};
    response.hang_up_after = 30'000;
  };
  expect_whole(resolve());
  EXPECT_EQ(ranges(), (std::vector<std::string>{"bytes=0-50107", "bytes=0-50107", "bytes=30000-50107"}));
}

TEST_F(Hub, StartsAgainAfterADamagedPartialFile) {
  home.write(partial_name(), std::string(20'000, 'x'));
  expect_whole(resolve());
}

TEST_F(Hub, NeverKeepsContentThatFailsItsHash) {
  for (const std::string name : {"tokenizer.json", kFirst}) {
    hub.tamper = [&](const HttpRequest& request, HttpResponse& response) {
      if (request.target.starts_with("/stored/") && request.target.ends_with(name)) response.body.back() ^= 1;
    };
    EXPECT_TRUE(refused_with({name, "does not match the hash"}));
    EXPECT_FALSE(fs::exists(cache() / "blobs" / hub.etag(name)));
    EXPECT_FALSE(fs::exists(cache() / "refs/main"));
  }
}

TEST_F(Hub, ConcurrentStartsDownloadEachBlobOnce) {
  std::thread other([] { EXPECT_NO_THROW(resolve()); });
  const fs::path folder = resolve();
  other.join();
  expect_whole(folder);
  EXPECT_EQ(ranges().size(), 1U);
}

// As where flock does nothing: while we fetch the blob, a second writer finishes it and a third starts over.
TEST_F(Hub, SharesAPartialFileWithWritersThatNoLockHoldsBack) {
  hub.tamper = [&](const HttpRequest& request, HttpResponse& /*response*/) {
    if (!gets_first_shard(request)) return;
    fs::rename(home.write(partial_name(), hub.files[kFirst]), cache() / "blobs" / hub.etag(kFirst));
    home.write(partial_name(), hub.files[kFirst].substr(0, 100));
  };
  expect_whole(resolve());
  EXPECT_EQ(ranges().size(), 1U);
}

TEST_F(Hub, ACommitToTheReadmeLeavesTheCachedModelInUse) {
  const fs::path folder = resolve();
  hub.commit = std::string(40, 'b');
  refuse_all(401, "GatedRepo", "/owner/model/resolve/");
  EXPECT_EQ(resolve(), folder);
  EXPECT_EQ(resolve_model({.model = "owner/model"}, [](const ModelHeaders& /*headers*/) {}), folder);
  EXPECT_EQ(resolve_headers({.model = "owner/model"}).folder, folder);

  hub.tamper = nullptr;
  resolve_tokenizer({.model = "owner/model"});
  EXPECT_EQ(read(cache() / "refs/main"), folder.filename());

  // Another client fetches the README, and so moves the branch.
  const std::string snapshot = "hub/models--owner--model/snapshots/" + hub.commit;
  home.write(snapshot + "/README.md", "new");
  home.write("hub/models--owner--model/refs/main", hub.commit);
  refuse_all(503, "");
  EXPECT_EQ(resolve(), folder);
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(resolve(), folder);
  EXPECT_TRUE(fails_with([&] { resolve(hub.commit); }, {"only part"}));

  const fs::path branch = home.write("hub/models--owner--model/refs/8bit", folder.filename().string());
  EXPECT_TRUE(refused_with({"only part"}));
  fs::remove(branch);
  fs::remove(home.path() / snapshot / "config.json");
  home.write(snapshot + "/config.json", "{ }");
  EXPECT_TRUE(refused_with({"only part"}));
}

TEST_F(Hub, OfflineUsesTheCacheAlone) {
  setenv("HF_HUB_OFFLINE", "True", 1);
  EXPECT_TRUE(refused_with({"holds nothing", "HF_HUB_OFFLINE"}));
  unsetenv("HF_HUB_OFFLINE");
  const fs::path folder = resolve();
  hub.api.take_requests();
  setenv("HF_HUB_OFFLINE", "1", 1);
  EXPECT_EQ(resolve(), folder);
  EXPECT_EQ(resolve(hub.commit), folder);
  fs::remove(folder / kSecond);
  EXPECT_TRUE(refused_with({"only part"}));
  EXPECT_TRUE(hub.api.take_requests().empty());
}

TEST_F(Hub, FallsBackOnTheCacheWhenTheHubIsDown) {
  const fs::path folder = resolve();
  refuse_all(503, "");
  EXPECT_EQ(resolve(), folder);
  hub.tamper = [](const HttpRequest& /*request*/, HttpResponse& response) { response.hang_up_after = 0; };
  EXPECT_EQ(resolve(), folder);
  EXPECT_TRUE(fails_with([] { resolve("v2"); }, {"holds nothing", "cannot reach " + hub.api.url()}));
}

TEST_F(Hub, ExplainsRefusals) {
  EXPECT_TRUE(
      fails_with([] { resolve_model({.model = "owner/modle"}); }, {"neither a folder", "spelling", "HF_TOKEN"}));
  refuse_all(404, "RevisionNotFound");
  EXPECT_TRUE(refused_with({"no branch, tag or commit 'main'"}));
  refuse_all(401, "GatedRepo", "/owner/model/resolve/");
  EXPECT_TRUE(refused_with({"gated", hub.api.url() + "/owner/model", "HF_TOKEN"}));
  hub.tamper = [](const HttpRequest& /*request*/, HttpResponse& response) { response.body = "<html>Sign in"; };
  EXPECT_TRUE(refused_with({"HF_ENDPOINT", "<html>Sign in"}));
  hub.tamper = [](const HttpRequest& /*request*/, HttpResponse& response) {
    response = {.status = 302, .headers = {{"Location", "/again"}}};
  };
  EXPECT_TRUE(refused_with({"redirected more than"}));
}

TEST_F(Hub, ExplainsRepositoriesThatCannotBeServed) {
  hub.files.erase(kSecond);
  EXPECT_TRUE(refused_with({kIndex, kSecond, "missing"}));
  hub.files = {{"model-Q4_K_M.gguf", ""}};
  EXPECT_TRUE(refused_with({"GGUF"}));
  hub.files = {{"params.json", "{}"}, {"consolidated.safetensors", ""}, {"tekken.json", "{}"}};
  EXPECT_TRUE(refused_with({"Mistral's own layout"}));
  hub.files = {{"config.json", "{}"}, {"pytorch_model.bin", ""}};
  EXPECT_TRUE(refused_with({"pytorch_model.bin", "Pickle"}));
  hub.files = {{"adapter_config.json", "{}"}, {"adapter_model.safetensors", ""}};
  EXPECT_TRUE(refused_with({"adapter"}));
  hub.files = {{"model.safetensors", ""}};
  EXPECT_TRUE(refused_with({"no config.json"}));
}

TEST_F(Hub, ExplainsPathsThatAreNoFolder) {
  const auto refused = [](const std::string& model, std::string_view fragment) {
    return fails_with([&] { resolve_model({.model = model}); }, {model, fragment});
  };
  EXPECT_EQ(resolve_model({.model = home.path()}), home.path());
  EXPECT_TRUE(refused(home.path() / "absent", "No such file"));
  EXPECT_TRUE(refused("./absent", "No such file"));
  EXPECT_TRUE(refused("models/owner/name", "No such file"));
  EXPECT_TRUE(refused(home.write("model.gguf", ""), "GGUF"));
  EXPECT_TRUE(refused(home.write("model.safetensors", ""), "the folder that holds it"));
  EXPECT_TRUE(refused(hub.api.url() + "/owner/model", "web address"));
  for (const char* address :
       {"hf.co/owner/model", "hf://owner/model", "https://huggingface.co/owner/model/tree/main"}) {
    EXPECT_TRUE(refused(address, "Hub id, owner/model"));
  }
  EXPECT_TRUE(refused("hf.co/owner/model:Q4_K_M", "GGUF"));
  EXPECT_TRUE(refused("owner/model@v2", "--revision"));
  EXPECT_TRUE(hub.api.take_requests().empty());
}

TEST_F(Hub, RefusesNamesThatLeaveTheFolder) {
  hub.tamper = [](const HttpRequest& /*request*/, HttpResponse& response) {
    response.headers["X-Linked-Etag"] = "../outside";
  };
  EXPECT_TRUE(refused_with({"no usable hash", "../outside"}));
  hub.tamper = nullptr;

  hub.files[kIndex] = R"({"weight_map": {"a": "../outside.safetensors"}})";
  hub.files["../outside.safetensors"] = "x";
  EXPECT_TRUE(refused_with({"../outside.safetensors", "outside the model's folder"}));
  hub.files["additional_chat_templates/../../outside.jinja"] = "x";
  EXPECT_TRUE(refused_with({"outside.jinja", "outside the model's folder"}));
  EXPECT_TRUE(fails_with([] { resolve_headers({.model = "owner/model"}); }, {"outside the model's folder"}));

  hub.commit = "../outside";
  EXPECT_TRUE(refused_with({"../outside", "commit"}));
}

TEST_F(Hub, SaysBeforehandThatTheDiskIsTooSmall) {
  hub.tamper = [](const HttpRequest& request, HttpResponse& response) {
    if (request.target.ends_with(kFirst)) response.headers["X-Linked-Size"] = std::to_string(int64_t{1} << 50);
  };
  EXPECT_TRUE(refused_with({"needs 1024.0 TiB", "free", "HF_HOME"}));
  EXPECT_TRUE(hub.storage.take_requests().empty());
}

TEST_F(Hub, HeadersComeAsSparseShardsOfTrueLength) {
  constexpr int64_t kLongHeader = 300'000;
  hub.files[kFirst] = shard(kLongHeader, 4'000'000);
  for (const bool honours_ranges : {true, false}) {
    hub.honours_ranges = honours_ranges;
    ModelHeaders headers = resolve_headers({.model = "owner/model"});
    const fs::path folder = headers.folder;
    EXPECT_EQ(headers.origin, ModelOrigin::hub_headers);
    EXPECT_EQ(names_in(folder), (Names{"config.json", "chat_template.jinja", kIndex, kFirst, kSecond}));
    EXPECT_TRUE(read(folder / kFirst) == hub.files[kFirst].substr(0, 8 + kLongHeader) + std::string(4'000'000, '\0'));
    EXPECT_EQ(fs::file_size(folder / kSecond), hub.files[kSecond].size());
    EXPECT_EQ(ranges(), (std::vector<std::string>{"bytes=0-262143", "bytes=262144-300007"}));
    struct stat status{};
    ASSERT_EQ(stat((folder / kFirst).c_str(), &status), 0);
    EXPECT_LT(status.st_blocks * 512, 3'000'000);
    headers = {};
    EXPECT_FALSE(fs::exists(folder));
  }
  EXPECT_TRUE(fs::is_empty(home.path()));
}

TEST_F(Hub, HeadersAreVettedBeforeADownloadAndNotAfter) {
  const auto refuse = [](const ModelHeaders& headers) {
    EXPECT_TRUE(headers.tokenizer_on_hub);
    fail("{} bytes are too many", fs::file_size(headers.folder / kSecond));
  };
  const std::string size = std::to_string(hub.files[kSecond].size());
  EXPECT_TRUE(fails_with([&] { resolve_model({.model = "owner/model"}, refuse); }, {size, "too many"}));
  EXPECT_TRUE(fs::is_empty(home.path()));
  const fs::path snapshot = resolve();
  EXPECT_EQ(resolve_model({.model = "owner/model"}, refuse), snapshot);
}

TEST_F(Hub, HeadersOfBrokenShardsAreLeftToTheReader) {
  hub.files[kFirst] = "version https://git-lfs";
  hub.files[kSecond] = "";
  const ModelHeaders headers = resolve_headers({.model = "owner/model"});
  EXPECT_EQ(read(headers.folder / kFirst), hub.files[kFirst]);
  EXPECT_EQ(read(headers.folder / kSecond), "");
}

TEST_F(Hub, HeadersOfAFolderOrACachedModelAreItsOwn) {
  EXPECT_EQ(resolve_headers({.model = home.path()}).origin, ModelOrigin::folder);
  const fs::path snapshot = resolve();
  const ModelHeaders headers = resolve_headers({.model = "owner/model"});
  EXPECT_EQ(headers.origin, ModelOrigin::cache);
  EXPECT_EQ(headers.folder, snapshot);
  fs::remove(snapshot / kSecond);
  EXPECT_EQ(resolve_headers({.model = "owner/model"}).origin, ModelOrigin::hub_headers);
}

}  // namespace
}  // namespace nibble::testing
