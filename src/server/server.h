#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "checkpoint/generation_defaults.h"
#include "engine/request.h"
#include "images/image_processor.h"
#include "models/model_task.h"
#include "text/chat_model.h"

namespace nibble {

// What each of a server's models may set for itself. The flags for templates and parsers are in ChatOptions.
struct ApiOptions {
  std::vector<std::string> model_names;  // --served-model-name, else MODEL as typed
  std::string model_root;                // MODEL as typed
  int max_logprobs = 20;                 // -1 lifts the cap
  bool trust_request_chat_template = false;
  bool return_tokens_as_token_ids = false;
  bool enable_prompt_tokens_details = false;
  bool enable_force_include_usage = false;
};

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8000;  // 0 takes any free one
  std::string uds;  // a Unix socket, in place of host and port
  std::string ssl_keyfile;
  std::string ssl_certfile;
  std::string root_path;
  std::vector<std::string> api_keys;  // --api-key, else VLLM_API_KEY; and those of --api-key-file
  std::vector<std::string> allowed_origins = {"*"};
  bool web_page = true;         // --disable-web-page
  bool adapter_routes = false;  // VLLM_ALLOW_RUNTIME_LORA_UPDATING

  bool log_requests = false;  // --enable-log-requests
  bool log_stats = true;      // --disable-log-stats
  bool log_access = true;     // --disable-uvicorn-access-log

  int max_queued_requests = 4096;      // sequences accepted and not yet finished; more are told 429
  double keep_alive_seconds = 75;      // VLLM_HTTP_TIMEOUT_KEEP_ALIVE
  double client_timeout_seconds = 30;  // for a client that stalls while it sends or receives
  double stream_silence_seconds = 10;  // --sse-keep-alive-interval: the longest silence on a stream, or 0
  double shutdown_seconds = 25;        // --shutdown-timeout: how long requests may run on after a signal
};

// A LoRA adapter, which requests name as their model.
struct ServedAdapter {
  std::string name;
  std::string path;  // as typed
  std::shared_ptr<const Adapter> weights;
};

struct ServedModel {
  Generator& generator;
  const ChatModel& text;
  ApiOptions options;
  TaskRules task;
  // After --generation-config and --override-generation-config. The server adds the tokenizer's end tokens.
  GenerationDefaults defaults;
  std::optional<int> max_new_tokens_cap;  // a max_new_tokens that no request may exceed
  // For the vllm:cache_config_info metric.
  int cache_page_tokens = 0;
  int64_t cache_pages = 0;
  // Its precision and memory, for /plan. Only the event loop's thread calls it.
  std::function<Json()> describe_plan;
  std::vector<ServedAdapter> adapters;  // at the start
  int adapter_slots = 0;
  // If it has room for more. Any thread may call it.
  std::function<ServedAdapter(const std::string& name, const std::string& path)> open_adapter;
  ImageInput images;
};

// Throws what a Server would, but takes no port.
void check_server_options(const ServerOptions& options);

enum class Shutdown : uint8_t { requested, engine_failed };

// The OpenAI API over HTTP.
class Server {
 public:
  // Takes the port and reads the TLS files, or throws. Clients that connect before serve() wait.
  explicit Server(ServerOptions options);
  ~Server();

  // "http://127.0.0.1:8000"
  std::string url() const;

  // Logs the URL and runs on this thread until SIGINT, SIGTERM or stop(), then lets requests finish; or until a
  // generator fails, which ends them with errors. Call it once. `request_memory` is what all requests together may
  // hold.
  Shutdown serve(std::span<const ServedModel> models, size_t request_memory);
  // After serve(), which waits for no worker. If one is still busy, the models must outlive this object, whose
  // destructor does wait.
  bool is_busy() const;
  // Any thread may call it.
  void stop();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nibble
