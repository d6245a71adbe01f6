#include "cli/flags/groups/groups.h"

namespace nibble {

void add_api_flags(Flags& flags, ApiOptions& api) {
  flags.group("API");
  flags.texts("--served-model-name", "NAME", "The first appears in replies (MODEL)", api.model_names);
  flags.number("--max-logprobs", "-1 lifts the cap (20)", api.max_logprobs, -1, Config::kMaxSize);
  flags.enables("--trust-request-chat-template", "Let requests bring a template", api.trust_request_chat_template);
  flags.enables("--return-tokens-as-token-ids", "Write log-probabilities' tokens as token_id:N",
                api.return_tokens_as_token_ids);
  flags.enables("--enable-prompt-tokens-details", "Report cached tokens", api.enable_prompt_tokens_details);
  flags.enables("--enable-force-include-usage", "Put usage on every chunk", api.enable_force_include_usage);
}

void add_server_flags(Flags& flags, ServerOptions& server) {
  flags.group(kServerGroup);
  flags.text("--host", "ADDRESS", "0.0.0.0 is every interface (127.0.0.1)", server.host);
  flags.number("--port", "(8000)", server.port, 0, 65535);
  flags.text("--uds", "PATH", "A Unix socket, in place of host and port", server.uds);
  flags.texts("--api-key", "KEY", "Accepted bearer tokens (VLLM_API_KEY)", server.api_keys);
  flags.value("--api-key-file", "FILE", "More of them, one on each line", [&](const std::string& path) {
    std::ranges::copy(read_key_file(path), std::back_inserter(server.api_keys));
  });
  flags.text("--ssl-keyfile", "FILE", "For TLS", server.ssl_keyfile);
  flags.text("--ssl-certfile", "FILE", "For TLS", server.ssl_certfile);
  flags.text("--root-path", "PATH", "The prefix that a proxy adds", server.root_path);
  flags.texts("--allowed-origins", "ORIGIN", "For CORS (*)", server.allowed_origins);
  flags.disables("--disable-web-page", "Serve no page at /", server.web_page);
  flags.size("--max-queued-requests", "More are told 429 (4096)", server.max_queued_requests, Config::kMaxSize);
  flags.size("--max-num-queued-reqs", "", server.max_queued_requests, Config::kMaxSize);
  flags.number("--client-timeout", "Seconds that a client may stall (30)", server.client_timeout_seconds, 0.01, 1e6);
  flags.number("--shutdown-timeout", "Seconds that requests may run on after SIGTERM (25)", server.shutdown_seconds,
               0.0, 1e6);
  flags.number("--sse-keep-alive-interval", "Seconds of silence before a stream shows life, or 0 for never (10)",
               server.stream_silence_seconds, 0.0, 1e6);
  flags.enables("--enable-log-requests", "Log prompts and settings", server.log_requests);
  flags.disables("--disable-log-stats", "Log no throughput lines", server.log_stats);
  flags.disables("--disable-uvicorn-access-log", "Log no line for each request", server.log_access);
}

}  // namespace nibble
