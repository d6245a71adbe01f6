#include "server/server.h"

#include <algorithm>
#include <ctime>
#include <unordered_map>
#include <utility>

#include "base/json_teardown.h"
#include "base/log/log.h"
#include "base/requests/slow_work.h"
#include "base/strings.h"
#include "server/access_log.h"
#include "server/api/routes.h"
#include "server/http/access.h"
#include "server/http/event_loop.h"
#include "server/job_runner.h"
#include "server/request_memory.h"

namespace nibble {
namespace {

constexpr size_t kMaxQuickBodyBytes = size_t{64} << 10;
constexpr size_t kMaxSlowBodyBytes = size_t{1} << 20;
constexpr size_t kMaxQueuedPromptTokens = size_t{1} << 27;
constexpr double kLogStatsSeconds = 10;

Lane lane_for(std::string_view body) {
  if (body.size() > kMaxSlowBodyBytes) return Lane::bulk;
  return body.size() <= kMaxQuickBodyBytes ? Lane::quick : Lane::slow;
}

ServerOptions normalized(ServerOptions options) {
  while (options.root_path.ends_with('/')) options.root_path.pop_back();
  if (!options.root_path.empty() && !options.root_path.starts_with('/')) options.root_path.insert(0, 1, '/');
  // An unset variable in a launch script must not leave the server open.
  if (std::ranges::any_of(options.api_keys, [](const std::string& key) { return trim(key).empty(); })) {
    fail_usage("--api-key is empty. Give a key, or leave the flag out to serve without one.");
  }
  return options;
}

}  // namespace

// Takes each request to its route's handler, past the guards and limits that all routes share.
class Router final : public HttpHandler {
 public:
  Router(const ServerOptions& options, std::span<const ServedModel> models, std::function<void(Task)> post)
      : options_(options), post_(std::move(post)), keys_(options.api_keys), models_(models), runner_(workers_, post_) {}

  ~Router() override { workers_.join(); }

  bool stop_workers() { return workers_.stop(); }

  std::optional<HttpResponse> screen(HttpRequest& request) override {
    request.id = request.header("x-request-id").substr(0, kMaxRequestIdBytes);
    if (request.id.empty()) request.id = random_id(24);
    request.reply_headers.emplace_back("X-Request-Id", request.id);
    if (auto preflight = apply_cors(options_.allowed_origins, request)) return preflight;
    const Route* route = find_route(request);
    if (!is_open(route) && !keys_.admit(request)) throw HttpError(401, "the API key is missing or wrong");
    if (route == nullptr) throw HttpError(404, fmt::format("there is no route {}", printable(request.path, 100)));
    if (route->method != method_of(request)) {
      request.reply_headers.emplace_back("Allow", route->method);
      throw HttpError(405, fmt::format("{} takes {}", route->path, route->method));
    }
    // A report may need no key, so a body that comes with it is never kept.
    if (const auto* report = std::get_if<Report*>(&route->handler)) {
      return (*report)({options_, models_, runner_.jobs() + preparing_.size(), started_, request.path});
    }
    // A web page may send other types to any server without asking first.
    if (!lower_case(request.header("content-type")).starts_with("application/json")) {
      throw HttpError::unreadable_body("Unsupported Media Type: send 'Content-Type: application/json'");
    }
    if (const auto coding = request.header("content-encoding"); !coding.empty() && coding != "identity") {
      throw HttpError(415, "compressed request bodies are not supported");
    }
    return std::nullopt;
  }

  void handle(const HttpRequest& request, HttpBody body, std::shared_ptr<Exchange> exchange) override {
    check_room(1, 0);
    const uint64_t key = next_key_++;
    const Lane lane = find_route(request)->changes_models() ? Lane::bulk : lane_for(body->text());
    exchange->on_abort([this, key] { preparing_.erase(key); });
    hand_to_worker(lane, key, exchange->gone(), std::make_shared<Unprepared>(request, std::move(body)));
    preparing_[key] = std::move(exchange);
  }

  std::string error_body(const HttpRequest& request, const HttpError& error) const override {
    const Route* route = find_route(request);
    return route != nullptr ? route->error_body(error) : openai_error(error);
  }

  void finished(const HttpRequest& request, const Outcome& outcome) override {
    const Route* route = find_route(request);
    models_.metrics_page().count_response(route != nullptr ? route->path : "other", outcome.status);
    const bool routine = is_open(route) && outcome.status == 200;
    if (options_.log_access && !routine) log_access(request, outcome);
  }

  bool tick() override {
    const Clock::time_point now = Clock::now();
    if (const double seconds = seconds_between(stats_logged_, now); options_.log_stats && seconds >= kLogStatsSeconds) {
      for (ModelList::Entry& model : models_.entries()) {
        for (Metrics& metrics : model.metrics) metrics.log_activity(seconds, models_.entries().size() > 1);
      }
      stats_logged_ = now;
    }
    if (options_.stream_silence_seconds > 0) runner_.keep_alive(options_.stream_silence_seconds);
    return models_.healthy();
  }

  void abandon() override {
    abandoned_ = true;
    runner_.fail_all(why_closed());
    for (const auto& [key, exchange] : std::exchange(preparing_, {})) exchange->fail(why_closed());
  }

 private:
  // What is left to do on the event loop once a worker has read a request.
  using Continuation = std::function<void(const std::shared_ptr<Exchange>&)>;

  struct Unprepared {
    HttpRequest request;
    HttpBody text;
    MemoryLease memory;
    TornDownJson body;  // null until it has been parsed
  };

  static bool is_open(const Route* route) { return route != nullptr && route->access == Access::open; }

  static std::string_view method_of(const HttpRequest& request) {
    return request.method == "HEAD" ? "GET" : std::string_view(request.method);
  }

  // The route for this path, with this method if there is one.
  const Route* find_route(const HttpRequest& request) const {
    std::string_view path = request.path;
    if (path.starts_with(options_.root_path + "/")) path.remove_prefix(options_.root_path.size());
    if (path.ends_with('/')) path.remove_suffix(1);
    if (!request.path.empty() && (path.empty() || request.path == options_.root_path)) path = kPagePath;
    const Route* found = nullptr;
    for (const Route& route : routes()) {
      if (!route.is_offered(options_)) continue;
      const bool matches =
          route.path == path || route.path == request.path || (route.is_folder() && path.starts_with(route.path));
      if (matches && (found == nullptr || route.method == method_of(request))) found = &route;
    }
    return found;
  }

  HttpError why_closed() const {
    if (models_.healthy()) return {503, "the server is shutting down"};
    if (const std::optional<EngineFailure> failure = models_.failure()) return {500, failure->cause};
    return {500, "the engine has failed, and the server is shutting down; its log has the cause"};
  }

  // An idle server takes a job of any size.
  void check_room(size_t sequences, size_t prompt_tokens) const {
    if (abandoned_) throw HttpError(503, why_closed().what());
    const size_t held = runner_.sequences() + preparing_.size();
    if (held > 0 && (std::cmp_greater(held + sequences, options_.max_queued_requests) ||
                     runner_.prompt_tokens() + prompt_tokens > kMaxQueuedPromptTokens)) {
      throw HttpError(429, fmt::format("the server's queue is full, with {} sequences; try again shortly", held));
    }
  }

  // Only preparing a request shows whether it has images, as they may lie in a stored conversation.
  void hand_to_worker(Lane lane, uint64_t key, const GoneFlag& gone, std::shared_ptr<Unprepared> unprepared) {
    workers_.run(lane, gone, [this, lane, key, gone, unprepared = std::move(unprepared)]() mutable {
      const NoSlowWork scope(lane != Lane::images);
      Continuation next = prepare(*unprepared);
      if (!next) return hand_to_worker(Lane::images, key, gone, std::move(unprepared));
      unprepared.reset();  // before the client can answer a refusal with a smaller request
      post_([this, key, gone, next = std::move(next)] { disconnect_on_failure(*gone, [&] { resume(key, next); }); });
    });
  }

  // On a worker's thread. Gives nothing if the request has work that is too slow for this one.
  Continuation prepare(Unprepared& unprepared) {
    const HttpRequest& request = unprepared.request;
    const LeasedText& text = *unprepared.text;
    MemoryLease& memory = unprepared.memory;
    TornDownJson& body = unprepared.body;
    const Route& route = *find_route(request);
    try {
      memory.resize(memory_to_prepare(text.text()));
      if (body.value.is_null()) body.value = parse_body(text.text());
      const Fields fields(body.value);
      if (const auto* change = std::get_if<Change*>(&route.handler)) {
        return [answer = (*change)(models_, fields)](const auto& exchange) {
          exchange->respond({200, answer, "text/plain; charset=utf-8"});
        };
      }
      const ModelList::Choice choice = models_.choose(fields, route.task);
      ModelList::Entry& model = *choice.entry;
      if (const auto* query = std::get_if<Query*>(&route.handler)) {
        JsonWriter json;
        (*query)(model.api, fields, json);
        return [answer = std::make_shared<LeasedText>(json.take())](const auto& exchange) {
          exchange->respond({200, answer->take()});
        };
      }
      auto job = std::make_shared<Job>(std::get<Generate*>(route.handler)(model.api, request, fields));
      job->model_name = model_name_in_reply(model.api, fields);
      for (Request& one : job->prepared.requests) one.adapter = choice.adapter ? choice.adapter->weights : nullptr;
      job->memory.resize(memory_to_run(job->prepared, model.api.model.task, memory.bytes()));
      if (options_.log_requests) log_info("request {}: {}", printable(job->id), printable(text.text(), 2000));
      return [this, &model, job, arrival = request.arrival](const auto& exchange) {
        start(model, std::move(*job), arrival, exchange);
      };
    } catch (const SlowWorkAhead&) {
      memory.resize(memory_to_wait(text.size(), memory.bytes()));
      return {};
    } catch (const std::exception& error) {
      const HttpError refusal = to_http_error(error, text.leased_bytes() + memory.bytes());
      return [refusal](const auto& exchange) { exchange->fail(refusal); };
    }
  }

  void resume(uint64_t key, const Continuation& next) {
    const auto waiting = preparing_.extract(key);
    if (waiting.empty() || *waiting.mapped()->gone()) return;
    try {
      next(waiting.mapped());
    } catch (const std::exception& error) {
      waiting.mapped()->fail(models_.healthy() ? to_http_error(error) : why_closed());
    }
  }

  void start(ModelList::Entry& model, Job job, Clock::time_point arrival, const std::shared_ptr<Exchange>& exchange) {
    size_t sequences = 0;
    size_t prompt_tokens = 0;
    for (const Request& request : job.prepared.requests) {
      sequences += request.choices;
      prompt_tokens += request.prompt.size() * request.choices;
    }
    check_room(queue_places(model.api.model, sequences), prompt_tokens);
    runner_.start(model, std::move(job), arrival, exchange);
  }

  const ServerOptions& options_;
  std::function<void(Task)> post_;
  ApiKeys keys_;
  ModelList models_;
  Workers workers_;
  JobRunner runner_;
  std::unordered_map<uint64_t, std::shared_ptr<Exchange>> preparing_;
  uint64_t next_key_ = 0;
  bool abandoned_ = false;
  std::time_t started_ = std::time(nullptr);
  Clock::time_point stats_logged_ = Clock::now();
};

void check_server_options(const ServerOptions& options) { check_tls_files(normalized(options)); }

struct Server::State {
  explicit State(ServerOptions given) : options(normalized(std::move(given))), loop(options) {}

  ServerOptions options;
  EventLoop loop;
  std::optional<Router> router;
};

Server::Server(ServerOptions options) : state_(std::make_unique<State>(std::move(options))) {}

Server::~Server() = default;

std::string Server::url() const { return state_->loop.url(); }

Shutdown Server::serve(std::span<const ServedModel> models, size_t request_memory) {
  set_memory_budget(request_memory);
  Router& router = state_->router.emplace(state_->options, models, state_->loop.poster());
  state_->loop.run(router);
  if (router.stop_workers()) state_->router.reset();
  const bool healthy = std::ranges::all_of(models, [](const ServedModel& model) { return model.generator.healthy(); });
  return healthy ? Shutdown::requested : Shutdown::engine_failed;
}

bool Server::is_busy() const { return state_->router.has_value(); }

void Server::stop() { state_->loop.stop(); }

}  // namespace nibble
