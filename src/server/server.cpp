#include "server/server.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <ctime>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/log.h"
#include "base/strings.h"
#include "base/utf8.h"
#include "server/http/access.h"
#include "server/job_reader.h"
#include "server/job_runner.h"
#include "server/responses.h"

namespace nibble {
namespace {

constexpr size_t kMaxQuickBodyBytes = size_t{64} << 10;
constexpr size_t kMaxQueuedPromptTokens = size_t{1} << 27;
constexpr size_t kMaxRequestIdBytes = 256;
constexpr double kLogStatsSeconds = 10;

enum class Action : uint8_t { health, version, metrics, load, models, chat, completion, tokenize, detokenize };

struct Route {
  std::string_view method;
  std::string_view path;
  Action action;

  bool needs_key() const { return action > Action::metrics; }
  bool has_body() const { return action >= Action::chat; }
};

constexpr std::array<Route, 11> kRoutes = {{
    {"GET", "/health", Action::health},
    {"GET", "/ping", Action::health},
    {"POST", "/ping", Action::health},
    {"GET", "/version", Action::version},
    {"GET", "/metrics", Action::metrics},
    {"GET", "/load", Action::load},
    {"GET", "/v1/models", Action::models},
    {"POST", "/v1/chat/completions", Action::chat},
    {"POST", "/v1/completions", Action::completion},
    {"POST", "/tokenize", Action::tokenize},
    {"POST", "/detokenize", Action::detokenize},
}};

class Api final : public HttpHandler {
 public:
  Api(const ServerOptions& options, const ServedModel& model, EventLoop& loop)
      : options_(options),
        model_(model),
        loop_(loop),
        post_(loop.poster()),
        keys_(options.api_keys),
        metrics_(options.model_names.front(), model),
        reader_(options, model),
        runner_(model, options.model_names.front(), loop, metrics_) {}

  std::optional<HttpResponse> screen(HttpRequest& request) override {
    if (const std::string_view id = request.header("x-request-id"); !id.empty()) {
      request.reply_headers.emplace_back("X-Request-Id", id.substr(0, kMaxRequestIdBytes));
    }
    if (auto preflight = apply_cors(options_.allowed_origins, request)) return preflight;
    const Route* route = find_route(request);
    if ((route == nullptr || route->needs_key()) && !keys_.admit(request)) {
      return HttpResponse{401, R"({"error":"Unauthorized"})"};
    }
    if (route == nullptr) {
      return ApiError(404, fmt::format("there is no route {}", printable(request.path, 100))).response();
    }
    if (route->method != method_of(request)) {
      request.reply_headers.emplace_back("Allow", route->method);
      return ApiError(405, fmt::format("{} takes {}", route->path, route->method)).response();
    }
    // A web page may send other types to any server without asking first.
    if (route->has_body() && !lower_case(request.header("content-type")).starts_with("application/json")) {
      return ApiError(400, "Unsupported Media Type: send 'Content-Type: application/json'", "", "Bad Request")
          .response();
    }
    if (const auto coding = request.header("content-encoding"); !coding.empty() && coding != "identity") {
      return ApiError(415, "compressed request bodies are not supported").response();
    }
    return std::nullopt;
  }

  void handle(const HttpRequest& request, HttpBody body, std::shared_ptr<Exchange> exchange) override {
    const Route& route = *find_route(request);
    if (!route.has_body()) return exchange->respond(report(route.action));
    check_room(1, 0);
    ++preparing_;
    const Lane lane = body->size() <= kMaxQuickBodyBytes ? Lane::quick : Lane::slow;
    const auto gone = std::make_shared<std::atomic<bool>>(false);
    exchange->on_abort([gone] { *gone = true; });
    loop_.offload(lane, [this, action = route.action, request, body = std::move(body), exchange = std::move(exchange),
                         gone]() mutable {
      Continuation next = *gone ? nullptr : prepare(action, request, *body);
      post_([this, next = std::move(next), exchange = std::move(exchange)] {
        --preparing_;
        try {
          if (exchange->is_open()) next(exchange);
        } catch (const std::exception& error) {
          exchange->respond(model_.generator.healthy() ? to_api_error(error).response() : why_closed().response());
        }
      });
    });
  }

  void answered(const HttpRequest& request, int status) override {
    const Route* route = find_route(request);
    const bool routine = route != nullptr && !route->needs_key() && status == 200;
    if (options_.log_access && !routine) {
      log_info("{} {} {} {}", request.peer, printable(request.method, 20), printable(request.path, 100), status);
    }
  }

  bool tick() override {
    const Clock::time_point now = Clock::now();
    if (const double seconds = seconds_between(stats_logged_, now); options_.log_stats && seconds >= kLogStatsSeconds) {
      metrics_.log_activity(seconds);
      stats_logged_ = now;
    }
    return model_.generator.healthy();
  }

  void abandon() override {
    abandoned_ = true;
    runner_.fail_all(why_closed());
  }

 private:
  // What is left to do on the event loop once a worker has read a request.
  using Continuation = std::function<void(const std::shared_ptr<Exchange>&)>;

  static std::string_view method_of(const HttpRequest& request) {
    return request.method == "HEAD" ? "GET" : std::string_view(request.method);
  }

  // The route for this path, with this method if there is one.
  const Route* find_route(const HttpRequest& request) const {
    std::string_view path = request.path;
    if (path.starts_with(options_.root_path + "/")) path.remove_prefix(options_.root_path.size());
    if (path.ends_with('/')) path.remove_suffix(1);
    const Route* found = nullptr;
    for (const Route& route : kRoutes) {
      const bool matches = route.path == path || route.path == request.path;
      if (matches && (found == nullptr || route.method == method_of(request))) found = &route;
    }
    return found;
  }

  ApiError why_closed() const {
    if (model_.generator.healthy()) return {503, "the server is shutting down"};
    return {500, "the engine has failed, and the server is shutting down; its log has the cause"};
  }

  // An idle server takes a job of any size.
  void check_room(size_t sequences, size_t prompt_tokens) const {
    if (abandoned_) throw why_closed();
    const size_t held = runner_.sequences() + preparing_;
    if (held > 0 && (std::cmp_greater(held + sequences, options_.max_queued_requests) ||
                     runner_.prompt_tokens() + prompt_tokens > kMaxQueuedPromptTokens)) {
      throw ApiError(429, fmt::format("the server's queue is full, with {} sequences; try again shortly", held));
    }
  }

  HttpResponse report(Action action) {
    if (action == Action::health) return {model_.generator.healthy() ? 200 : 503, "", "text/plain"};
    if (action == Action::metrics) return {200, metrics_.scrape(), "text/plain; version=0.0.4; charset=utf-8"};
    Json body;
    if (action == Action::version) body["version"] = NIBBLE_VERSION;
    if (action == Action::load) body["server_load"] = runner_.jobs() + preparing_;
    if (action == Action::models) {
      body["object"] = "list";
      for (const std::string& name : options_.model_names) {
        body["data"].push_back({{"id", name},
                                {"object", "model"},
                                {"created", started_},
                                {"owned_by", "nibble"},
                                {"root", options_.model_root},
                                {"parent", nullptr},
                                {"max_model_len", model_.generator.max_context()},
                                {"permission", Json::array()}});
      }
    }
    return {200, to_json_text(body)};
  }

  // On a worker's thread.
  Continuation prepare(Action action, const HttpRequest& request, std::string_view text) {
    HttpResponse response;
    try {
      const Json body = parse_body(text);
      if (action == Action::chat || action == Action::completion) {
        auto job =
            std::make_shared<Job>(action == Action::chat ? reader_.read_chat(body) : reader_.read_completion(body));
        name_job(request, *job);
        if (options_.log_requests) log_info("request {}: {}", printable(job->id), printable(text, 2000));
        return [this, job](const std::shared_ptr<Exchange>& exchange) { start(std::move(*job), exchange); };
      }
      response.body = to_json_text(action == Action::tokenize ? reader_.tokenize(body) : reader_.detokenize(body));
    } catch (const std::exception& error) {
      response = to_api_error(error).response();
    }
    return [response = std::move(response)](const std::shared_ptr<Exchange>& exchange) { exchange->respond(response); };
  }

  static void name_job(const HttpRequest& request, Job& job) {
    const std::string_view header = request.header("x-request-id");
    const std::string suffix = to_valid_utf8((header.empty() ? job.id : header).substr(0, kMaxRequestIdBytes));
    job.id = (job.chat ? "chatcmpl-" : "cmpl-") + (suffix.empty() ? random_id(24) : suffix);
    job.arrival = request.arrival;
  }

  void start(Job job, const std::shared_ptr<Exchange>& exchange) {
    size_t prompt_tokens = 0;
    for (const Request& request : job.requests) prompt_tokens += request.prompt.size();
    check_room(job.requests.size(), prompt_tokens);
    runner_.start(std::move(job), exchange);
  }

  const ServerOptions& options_;
  const ServedModel& model_;
  EventLoop& loop_;
  std::function<void(Task)> post_;
  ApiKeys keys_;
  Metrics metrics_;
  JobReader reader_;
  JobRunner runner_;
  size_t preparing_ = 0;
  bool abandoned_ = false;
  std::time_t started_ = std::time(nullptr);
  Clock::time_point stats_logged_ = Clock::now();
};

ServerOptions normalized(ServerOptions options) {
  if (options.model_names.empty()) options.model_names = {options.model_root};
  while (options.root_path.ends_with('/')) options.root_path.pop_back();
  if (!options.root_path.empty() && !options.root_path.starts_with('/')) options.root_path.insert(0, 1, '/');
  // An unset variable in a launch script must not leave the server open.
  if (std::ranges::any_of(options.api_keys, [](const std::string& key) { return trim(key).empty(); })) {
    fail_usage("--api-key is empty. Give a key, or leave the flag out to serve without one.");
  }
  return options;
}

}  // namespace

void check_server_options(const ServerOptions& options) { check_tls_files(normalized(options)); }

struct Server::State {
  explicit State(ServerOptions given) : options(normalized(std::move(given))), loop(options) {}

  ServerOptions options;
  EventLoop loop;
};

Server::Server(ServerOptions options) : state_(std::make_unique<State>(std::move(options))) {}

Server::~Server() = default;

std::string Server::url() const { return state_->loop.url(); }

Shutdown Server::serve(const ServedModel& model) {
  Api api(state_->options, model, state_->loop);
  state_->loop.run(api);
  return model.generator.healthy() ? Shutdown::requested : Shutdown::engine_failed;
}

void Server::stop() { state_->loop.stop(); }

}  // namespace nibble
