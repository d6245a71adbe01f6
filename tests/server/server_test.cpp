#include "server/server.h"

#include <future>
#include <nlohmann/json.hpp>
#include <set>

#include "base/strings.h"
#include "server/api/routes.h"
#include "server/client.h"
#include "server/http/http.h"
#include "server/workers.h"
#include "support/errors.h"
#include "support/fake_generator.h"
#include "support/files.h"

// What a real engine or a well-behaved client cannot be made to do. tests/api covers the rest.
namespace nibble::testing {
namespace {

constexpr std::string_view kCompletions = "/v1/completions";
constexpr std::string_view kLongStream = R"({"prompt": "a", "max_tokens": 100000, "stream": true})";
constexpr std::string_view kLongWhole = R"({"prompt": "a", "max_tokens": 100000})";

int status_of(const std::string& response) { return std::stoi(response.substr(9, 3)); }
Json body_of(const std::string& response) { return Json::parse(response.substr(response.find("\r\n\r\n"))); }

std::vector<Json> events_of(std::string_view response) {
  std::vector<Json> events;
  for (size_t at = response.find("data: {"); at != std::string::npos; at = response.find("\ndata: {", at + 1)) {
    const size_t start = response.find('{', at);
    events.push_back(Json::parse(response.substr(start, response.find('\n', start) - start)));
  }
  return events;
}

class ServerTest : public ::testing::Test {
 protected:
  void start(const std::filesystem::path& folder = tiny_model()) {
    text.emplace(folder);
    model.emplace(ServedModel{generator, *text, api, {}, defaults, cap});
    server.emplace(options);
    ending = std::async(std::launch::async, [this] { return server->serve({&*model, 1}, request_memory); });
  }

  void TearDown() override {
    if (!ending.valid()) return;
    server->stop();
    server->stop();
    ending.get();
    set_memory_budget(SIZE_MAX);
  }

  void say(std::string_view words, std::optional<int> choice = {}) {
    generator.say(text->tokenizer().encode(words, false), choice);
  }

  std::string exchange(std::string_view request) { return Client(server->url()).send(request).read_until(); }
  std::string post(std::string_view body, std::string_view path = kCompletions) {
    return exchange(post_text(path, body));
  }

  bool comes_to_run(int sequences) {
    for (int i = 0; i < 6000 && generator.stats().running != sequences; ++i) usleep(10'000);
    return generator.stats().running == sequences;
  }

  ServerOptions options{.port = 0, .log_access = false};
  ApiOptions api{.model_names = {"m"}};
  GenerationDefaults defaults;
  std::optional<int> cap;
  size_t request_memory = size_t{8} << 30;
  FakeGenerator generator;
  std::optional<ChatModel> text;
  std::optional<ServedModel> model;
  std::optional<Server> server;
  std::future<Shutdown> ending;
};

TEST(JsonWriter, WritesWhatADocumentWould) {
  const std::string text = "é\"\\\n\x7F\xE6\x97";
  const std::vector<int32_t> ids = {-1, 2};
  JsonWriter json;
  json.object([&] {
    json.field(text, text);
    json.field("ids", ids);
    json.key("list").list([&] {
      json.object([] {});
      json.value(nullptr);
      for (const double number : {-9999.0, 0.0, -1.5e-7, double{-0.1F}, double{INFINITY}}) json.value(number);
    });
  });
  const Json list = {Json::object(), nullptr, -9999.0, 0.0, -1.5e-7, -0.1F, nullptr};
  EXPECT_EQ(json.take(), to_json_text({{text, text}, {"ids", ids}, {"list", list}}));
}

TEST(RequestBody, OnlyTokenIdsMayRunToMillions) {
  const std::string half = Json(std::vector<int>(500'001)).dump();
  const auto parse_twice = [](std::string_view key, std::string_view item) {
    return parse_body(fmt::format(R"({{"{0}": [{1}, {1}]}})", key, item));
  };
  EXPECT_EQ(parse_twice("prompt", half)["prompt"][1].size(), 500'001U);
  EXPECT_NO_THROW(parse_twice("messages", R"({"content": ")" + half + "\"}"));
  EXPECT_TRUE(fails_with([&] { parse_twice("documents", half); }, {"1000000 values"}));
  EXPECT_TRUE(fails_with([&] { parse_twice("messages", R"({"arguments": ")" + half + "\"}"); }, {"1000000 values"}));
}

TEST_F(ServerTest, ABusyPortFailsAtOnce) {
  const Server first(options);
  options.port = std::stoi(first.url().substr(first.url().rfind(':') + 1));
  EXPECT_TRUE(fails_with([&] { Server{options}; }, {"in use", "--port"}));
}

TEST_F(ServerTest, BadOptionsFailAtOnce) {
  EXPECT_TRUE(fails_with([] { Server({.port = 0, .ssl_certfile = "missing.pem"}); }, {"missing.pem", "no such file"}));
  EXPECT_TRUE(fails_with([] { Server({.port = 0, .api_keys = {""}}); }, {"--api-key"}));
}

TEST_F(ServerTest, StreamsNeitherSplitCharactersNorLeakStopStrings) {
  start();
  say("é🙂 EN, END!");
  std::string seen;
  const std::vector<Json> events =
      events_of(post(R"({"prompt": "a", "max_tokens": 99, "stream": true, "stop": "END"})"));
  for (const Json& event : events) seen += event["choices"][0]["text"].get<std::string>();
  EXPECT_EQ(seen, "é🙂 EN, ");
  EXPECT_EQ(events.back()["choices"][0]["stop_reason"], "END");
  EXPECT_TRUE(comes_to_run(0));
}

TEST_F(ServerTest, TheRequestBeatsTheModelsDefaults) {
  defaults = {.end_tokens = {9}, .temperature = 0.5F, .top_k = 7, .repetition_penalty = 1.5F, .max_new_tokens = 3};
  cap = 5;
  start();
  say("123456789");
  const Json chat =
      body_of(post(R"({"messages": [{"role": "user", "content": "a"}], "top_k": -1, "seed": "4", "n": 2.0})",
                   "/v1/chat/completions"));
  const Request request = generator.last_request();
  EXPECT_EQ(chat["choices"][1]["message"]["content"], "123");
  EXPECT_EQ(request.sampling.temperature, 0.5F);
  EXPECT_EQ(request.sampling.repetition_penalty, 1.5F);
  EXPECT_EQ(request.sampling.top_k, 0);
  EXPECT_EQ(request.sampling.seed, 4U);
  EXPECT_EQ(request.choices, 2);
  EXPECT_EQ(request.stop_tokens, (std::vector<int32_t>{9, 2}));
  EXPECT_EQ(body_of(post(kLongWhole))["choices"][0]["text"], "12345");
}

TEST_F(ServerTest, EachPromptIsOneRequestWithAFilterForEachChoice) {
  start();
  say("1", 0);
  say("2", 1);
  const Json reply =
      body_of(post(R"({"prompt": [[5], [6, 7]], "n": 2, "max_tokens": 1, "structured_outputs": {"regex": "[12]"}})"));
  std::string texts;
  for (const Json& choice : reply["choices"]) texts += choice["text"].get<std::string>();
  EXPECT_EQ(texts, "1212");
  EXPECT_EQ(reply["usage"]["prompt_tokens"], 3);

  const std::vector<Request> requests = generator.requests();
  ASSERT_EQ(requests.size(), 2U);
  EXPECT_EQ(requests[1].prompt, (std::vector<int32_t>{6, 7}));
  std::set<std::shared_ptr<TokenFilter>> filters;
  for (const Request& request : requests) {
    EXPECT_EQ(request.choices, 2);
    EXPECT_EQ(request.filters.size(), 2U);
    filters.insert(request.filters.begin(), request.filters.end());
  }
  EXPECT_EQ(filters.size(), 4U);
}

TEST_F(ServerTest, AStopStringCancelsOnlyItsChoice) {
  start();
  Client client(server->url());
  client.send(post_text(kCompletions, R"({"prompt": ["a", "b"], "n": 3, "stop": "9"})"));
  ASSERT_TRUE(comes_to_run(6));
  say("19", 1);
  ASSERT_TRUE(comes_to_run(4));
  say("23</s>");
  const Json reply = body_of(client.read_until());
  ASSERT_EQ(reply["choices"].size(), 6U);
  for (size_t i = 0; i < 6; ++i) {
    EXPECT_EQ(reply["choices"][i]["text"], i % 3 == 1 ? "1" : "23");
    EXPECT_EQ(reply["choices"][i]["stop_reason"], i % 3 == 1 ? Json("9") : Json());
  }
}

TEST_F(ServerTest, APriorityNeedsAnEngineThatSchedulesByIt) {
  start();
  say("</s>");
  const auto post_with = [&](auto priority) {
    return post(fmt::format(R"({{"prompt": "a", "priority": {}}})", priority));
  };
  EXPECT_EQ(status_of(post_with(0)), 200);
  const Json error = body_of(post_with(-1))["error"];
  EXPECT_EQ(error["code"], 400);
  EXPECT_EQ(error["param"], "priority");
  EXPECT_TRUE(contains(error["message"].get<std::string>(), "--scheduling-policy priority"));

  generator.schedule_by_priority();
  for (const int64_t priority : {INT64_MIN, int64_t{-1}, int64_t{7}, INT64_MAX}) {
    EXPECT_EQ(status_of(post_with(priority)), 200);
    EXPECT_EQ(generator.last_request().priority, priority);
  }
  EXPECT_EQ(status_of(post_with(UINT64_MAX)), 400);
}

TEST_F(ServerTest, EveryRouteNeedsTheKeyButThePageAndThoseForMonitoring) {
  options.api_keys = {"k"};
  start();
  std::set<std::string_view> open;
  for (const Route& route : routes()) {
    const std::string head = fmt::format("{} {} HTTP/1.0\r\n", route.method, route.path);
    if (status_of(exchange(head + "\r\n")) != 401) open.insert(route.path);
    EXPECT_NE(status_of(exchange(head + "Authorization: Bearer k\r\n\r\n")), 401) << route.path;
  }
  EXPECT_EQ(open, (std::set<std::string_view>{"/", "/health", "/metrics", "/ping", "/version"}));
}

TEST_F(ServerTest, TakesAPromptOfOver131000Tokens) {
  start();
  say("</s>");
  const Json reply = body_of(post(R"({"prompt": ")" + std::string(140'000, '7') + "\"}"));
  EXPECT_EQ(reply["usage"]["prompt_tokens"], 140'000);
  EXPECT_EQ(generator.last_request().prompt.size(), 140'000U);
}

TEST_F(ServerTest, ServesTokenIdsWithoutATokenizer) {
  const TempFolder empty;
  start(empty.path());
  generator.say({399});
  const Json reply = body_of(post(R"({"prompt": [1], "max_tokens": 1, "logprobs": 0})"));
  EXPECT_EQ(reply["choices"][0]["logprobs"]["tokens"][0], "token_id:399");
  EXPECT_TRUE(contains(post(R"({"prompt": "a"})"), "no tokenizer.json"));
}

TEST_F(ServerTest, AClientThatGoesFreesItsSequences) {
  start();
  for (const std::string_view body : {kLongStream, kLongWhole}) {
    {
      Client client(server->url());
      client.send(post_text(kCompletions, body));
      ASSERT_TRUE(comes_to_run(1));
    }
    EXPECT_TRUE(comes_to_run(0));
  }
}

TEST_F(ServerTest, AFullQueueIsTold429) {
  options.max_queued_requests = 2;
  start();
  Client first(server->url());
  first.send(post_text(kCompletions, kLongWhole));
  ASSERT_TRUE(comes_to_run(1));
  const std::string refusal = post(R"({"prompt": "a", "n": 2})");
  EXPECT_EQ(status_of(refusal), 429);
  EXPECT_TRUE(contains(refusal, "Retry-After"));
  say("</s>");
  EXPECT_EQ(status_of(first.read_until()), 200);
  EXPECT_EQ(status_of(post(R"({"prompt": "a", "n": 3})")), 200);
}

TEST_F(ServerTest, ARequestIsToldWhetherItsMemoryMayComeFree) {
  request_memory = size_t{64} << 20;
  start();
  say("</s>");
  const auto post_of_size = [&](size_t bytes) {
    return post(fmt::format(R"({{"prompt": "a", "user": "{}"}})", std::string(bytes, 'u')));
  };
  EXPECT_EQ(status_of(post_of_size(8 << 20)), 413);
  {
    const MemoryLease others(50 << 20);
    EXPECT_EQ(status_of(post_of_size(1 << 20)), 429);
    EXPECT_EQ(status_of(post_of_size(1000)), 200);
  }
  EXPECT_EQ(status_of(post_of_size(1 << 20)), 200);
}

TEST_F(ServerTest, AWholeResponseFailsOnceItOutgrowsTheMemory) {
  request_memory = size_t{4} << 20;
  start();
  generator.say(std::vector<int32_t>(50'000, 4));
  EXPECT_EQ(status_of(post(R"({"prompt": "a", "max_tokens": 100000, "logprobs": 20})")), 413);
  EXPECT_TRUE(comes_to_run(0));
}

TEST_F(ServerTest, ARouteThatNeedsNoKeyIsAnsweredBeforeItsBodyComes) {
  options.api_keys = {"k"};
  start();
  const std::string response = exchange("POST /ping HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n");
  EXPECT_EQ(status_of(response), 200);
  EXPECT_TRUE(contains(response, "Connection: close"));
}

TEST(Workers, StopWorkingForAClientThatHasGone) {
  const ChatModel text(tiny_model());
  const GoneFlag gone = std::make_shared<std::atomic<bool>>(false);
  std::promise<void> begun;
  std::promise<void> cancelled;
  Workers workers;
  workers.run(Lane::bulk, gone, [&] {
    begun.set_value();
    try {
      while (true) text.tokenizer().encode("one of many prompts", false);
    } catch (const std::runtime_error&) {
      cancelled.set_value();
    }
  });
  begun.get_future().get();
  EXPECT_FALSE(workers.stop());
  *gone = true;
  cancelled.get_future().get();
}

TEST(Workers, LargeTasksLeaveThreadsForSmallerOnes) {
  const auto new_client = [] { return std::make_shared<std::atomic<bool>>(false); };
  std::promise<void> done;
  const std::shared_future<void> smaller_done = done.get_future();
  Workers workers;
  for (int i = 0; i < 16; ++i) workers.run(Lane::bulk, new_client(), [smaller_done] { smaller_done.get(); });
  workers.run(Lane::slow, new_client(), [&] { done.set_value(); });
  smaller_done.get();
}

TEST(Workers, ATaskWithoutMemoryCostsOnlyItsClient) {
  const GoneFlag gone = std::make_shared<std::atomic<bool>>(false);
  Workers workers;
  workers.run(Lane::quick, gone, [] { throw std::bad_alloc(); });
  for (int i = 0; i < 6000 && !*gone; ++i) usleep(10'000);
  EXPECT_TRUE(*gone);
  EXPECT_EQ(to_http_error(std::bad_alloc()).status(), 503);
}

TEST_F(ServerTest, AnErrorInMidStreamIsAnEvent) {
  start();
  generator.say({4, -1});
  const std::string response = post(kLongStream);
  EXPECT_EQ(events_of(response).back()["error"]["message"], "the device is on fire");
  EXPECT_TRUE(response.ends_with("data: [DONE]\n\n"));
  EXPECT_EQ(status_of(post(kLongWhole)), 500);
}

TEST_F(ServerTest, AFailedEngineEndsRequestsAndTheServer) {
  start();
  Client client(server->url());
  client.send(post_text(kCompletions, kLongWhole));
  ASSERT_TRUE(comes_to_run(1));
  generator.break_down();
  EXPECT_EQ(status_of(client.read_until()), 500);
  EXPECT_EQ(status_of(exchange("GET /health HTTP/1.0\r\n\r\n")), 503);
  EXPECT_EQ(status_of(post(kLongWhole)), 503);
  EXPECT_EQ(ending.get(), Shutdown::engine_failed);
}

TEST_F(ServerTest, StoppingLetsOpenRequestsFinish) {
  start();
  Client idle(server->url());
  Client busy(server->url());
  busy.send(post_text(kCompletions, kLongWhole));
  ASSERT_TRUE(comes_to_run(1));
  server->stop();
  EXPECT_EQ(idle.read_until(), "");
  say("late</s>");
  EXPECT_EQ(body_of(busy.read_until())["choices"][0]["text"], "late");
  EXPECT_EQ(ending.get(), Shutdown::requested);
}

TEST_F(ServerTest, StoppingWaitsOnlySoLong) {
  options.shutdown_seconds = 0.1;
  start();
  Client client(server->url());
  client.send(post_text(kCompletions, kLongStream));
  ASSERT_TRUE(comes_to_run(1));
  server->stop();
  EXPECT_EQ(events_of(client.read_until()).back()["error"]["code"], 503);
  EXPECT_EQ(ending.get(), Shutdown::requested);
}

TEST_F(ServerTest, StalledClientsAreLetGo) {
  options.client_timeout_seconds = options.keep_alive_seconds = 0.3;
  start();
  EXPECT_EQ(exchange(""), "");
  EXPECT_EQ(status_of(exchange("GET /health HTTP/1.1\r\n\r\n")), 200);
  EXPECT_EQ(status_of(exchange("GET /health HTTP/1.1\r\nHost")), 408);
  EXPECT_EQ(status_of(exchange(post_text(kCompletions, kLongWhole).substr(0, 90))), 408);

  Client deaf(server->url());
  deaf.send(post_text(kCompletions, kLongStream));
  ASSERT_TRUE(comes_to_run(1));
  generator.say(std::vector<int32_t>(50'000, 4));
  EXPECT_TRUE(comes_to_run(0));
}

TEST_F(ServerTest, SpeaksHttp11) {
  start();
  Client client(server->url());
  client.send(
      "POST /tokenize?x=1 HTTP/1.1\r\ncontent-type: Application/JSON; charset=utf-8\r\nTransfer-Encoding: "
      "chunked\r\nExpect: 100-continue\r\n\r\n");
  EXPECT_EQ(client.read_until("\r\n\r\n"), "HTTP/1.1 100 Continue\r\n\r\n");
  client.send(
      "5\r\n{\"pro\r\nb\r\nmpt\": \"12\"}\r\n0\r\n\r\nHEAD /version HTTP/1.1\r\n\r\nGET /nowhere HTTP/1.1\r\n\r\nGET "
      "/load HTTP/1.1\r\nConnection: close\r\n\r\n");
  const std::string responses = client.read_until();
  EXPECT_TRUE(contains(responses, R"("tokens":[20,21])"));
  EXPECT_FALSE(contains(responses, R"("version")"));
  EXPECT_TRUE(contains(responses, "HTTP/1.1 404"));
  EXPECT_TRUE(responses.ends_with(R"({"server_load":0})"));
}

TEST_F(ServerTest, AStreamComesInChunksAndLeavesTheConnectionOpen) {
  start();
  say("</s>");
  Client client(server->url());
  client.send(replace_all(post_text(kCompletions, kLongStream), "HTTP/1.0", "HTTP/1.1"));
  EXPECT_TRUE(contains(client.read_until("\r\n\r\n"), "Transfer-Encoding: chunked\r\n"));
  EXPECT_TRUE(client.read_until("\r\n0\r\n\r\n").ends_with("\r\ne\r\ndata: [DONE]\n\n\r\n0\r\n\r\n"));
  EXPECT_TRUE(client.send("GET /load HTTP/1.0\r\n\r\n").read_until().ends_with(R"({"server_load":0})"));
}

TEST_F(ServerTest, RefusesWhatIsMalformedOrTooLarge) {
  start();
  std::string many_keys = "{";
  for (int i = 0; i < 5000; ++i) many_keys += fmt::format("\"{}\": 0, ", i);
  std::string many_headers;
  for (size_t i = 0; i < kMaxHeaders; ++i) many_headers += "A: b\r\n";
  const std::vector<std::tuple<std::string, int, std::string_view>> cases = {
      {"\x16\x03\x01 not HTTP\r\n\r\n", 400, "not valid HTTP"},
      {"GET /health HTTP/1.1\r\nA: " + std::string(100'000, 'a') + "\r\n\r\n", 431, "32"},
      {post_text(kCompletions, "{}", many_headers), 431, "256 headers"},
      {post_text(kCompletions, std::string(kMaxBodyBytes + 1, ' ')), 413, "32"},
      {post_text(kCompletions, "{}", "Transfer-Encoding: gzip\r\n"), 400, "Transfer-Encoding"},
      {post_text(kCompletions, "{}", "Content-Encoding: gzip\r\n"), 415, "compressed"},
      {"POST /v1/completions HTTP/1.0\r\nContent-Length: 2\r\n\r\n{}", 400, "application/json"},
      {"GET /v1/completions HTTP/1.0\r\n\r\n", 405, "POST"},
      {post_text(kCompletions, ""), 400, "not valid JSON"},
      {post_text(kCompletions, "{\"prompt\": \"\xFF\"}"), 400, "not valid JSON"},
      {post_text(kCompletions, std::string(100'000, '[')), 400, "nested"},
      {post_text(kCompletions, std::string(3'000'000, '"')), 400, "strings"},
      {post_text("/tokenize", R"({"prompt": ")" + std::string(5 << 20, 'a') + "\"}"), 400, "longer than"},
      {post_text(kCompletions, many_keys + "\"prompt\": \"a\"}"), 400, "keys"},
  };
  for (const auto& [request, status, words] : cases) {
    const std::string response = exchange(request);
    EXPECT_EQ(status_of(response), status) << response;
    EXPECT_TRUE(contains(body_of(response)["error"]["message"].get<std::string>(), words)) << response;
  }
}

TEST_F(ServerTest, TextCannotBreakOutOfALabelOrAHeader) {
  api.model_names = {"a\"b\nc"};
  start();
  const std::string response = exchange("GET /metrics HTTP/1.0\r\nX-Request-Id: a\t\x85z\r\n\r\n");
  EXPECT_TRUE(contains(response, R"(model_name="a\"b\nc")")) << response.substr(0, 600);
  EXPECT_TRUE(contains(response, "X-Request-Id: a??z\r\n"));
}

}  // namespace
}  // namespace nibble::testing
