#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "server/server.h"

namespace prometheus {
class Registry;
}

namespace nibble {

// Times are in seconds since the request arrived.
struct SequenceRecord {
  bool cut_short = false;  // by its length
  int64_t prompt_tokens = 0;
  int64_t output_tokens = 0;
  double queued_for = 0;
  double started_at = 0;
  double first_token_at = 0;
  double last_token_at = 0;
};

// All the models' metrics, in Prometheus's format.
class MetricsPage {
 public:
  MetricsPage();

  // `route` must be one of a few, and never a client's own text.
  void count_response(std::string_view route, int status);
  std::string text() const;

 private:
  friend class Metrics;
  std::shared_ptr<prometheus::Registry> registry_;
  int engines_ = 0;
};

// vLLM's metrics for one replica of a model, and its periodic line in the log. For the event loop's thread.
class Metrics {
 public:
  Metrics(const ServedModel& model, const Generator& replica, MetricsPage& page);
  ~Metrics();

  void first_output(int64_t prompt_tokens, double seconds);
  // `gap` is the time since the token before, or negative for the first.
  void token(double gap);
  void sequence_finished(const SequenceRecord& record);
  void sequence_failed(bool by_client);
  void request_finished(int64_t longest_output);

  // Brings in those that the engine keeps.
  void refresh();
  // Logs the rates over the `seconds` since the last call, unless nothing happened.
  void log_activity(double seconds, bool with_name);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace nibble
