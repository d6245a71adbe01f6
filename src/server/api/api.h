#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "server/api/request/fields.h"
#include "server/api/response/response_store.h"
#include "server/http/http.h"
#include "server/server.h"
#include "text/input_processor.h"

// What every API is built from. It reads a body into a GenerationRequest, and writes each Reply out in its own shapes.
namespace nibble {

// Any thread may use it.
struct ApiContext {
  const ServedModel& model;
  ResponseStore& stored;
  const ApiOptions& options = model.options;
  InputProcessor inputs{model.text, model.generator, model.defaults, model.max_new_tokens_cap, model.images};
};

// Writes the response to one request, whole or as server-sent events.
class ResponseWriter {
 public:
  virtual ~ResponseWriter() = default;

  virtual std::string whole(std::span<const ChoiceOutput> choices, const Usage& usage) = 0;

  // What a pooling model gave for a prompt, before whole().
  virtual void keep_pooled(size_t /*prompt*/, std::span<const float> /*row*/) {}

  // A stream's start, and what it repeats while it has nothing to say.
  virtual std::string first_events() { return ""; }
  virtual std::string keep_alive_events() { return ": keep-alive\n\n"; }
  // For each step of each choice, even one that added no text. `usage` is that choice's so far.
  virtual std::string events(size_t choice, const ChoiceOutput& output, const Usage& usage) = 0;
  // One of these two ends the stream.
  virtual std::string last_events(const Usage& usage) = 0;
  virtual std::string error_events(const HttpError& error) = 0;
};

// A request that is ready to run, and the way to answer it.
struct Job {
  std::string id;
  bool stream = false;
  PreparedRequest prepared;
  std::unique_ptr<ResponseWriter> writer;
  MemoryLease memory;
  std::string model_name;
};

// Whether an event begins another block or item of a reply, after one of the kind `open`.
inline bool begins_part(const ReplyEvent& event, std::optional<ReplyEvent::Kind> open) {
  return event.kind == ReplyEvent::Kind::call || (event.kind != ReplyEvent::Kind::arguments && event.kind != open);
}

// That of the adapter that the request names, or else the model's first.
std::string model_name_in_reply(const ApiContext& api, const Fields& fields);

// Letters and digits that nobody can guess.
std::string random_id(size_t length);
// A server-sent event that is named after its object's "type".
std::string typed_event(const Json& object);

// The prefix and then the X-Request-Id header, or else the body's request_id, or else the id that we gave the request.
std::string response_id(std::string_view prefix, const HttpRequest& http, const Fields& fields);
// For a reply's call number `index`, of the function `name`. Without the prefix if the model's template could not take
// that back.
std::string tool_call_id(std::string_view prefix, const ReplyRules& rules, std::string_view name, size_t index);

}  // namespace nibble
