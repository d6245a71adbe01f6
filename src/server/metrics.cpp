#include "server/metrics.h"

#include <fmt/ranges.h>
#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/log/log.h"
#include "base/strings.h"
#include "base/utf8.h"

namespace nibble {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using Labels = std::map<std::string, std::string>;

// 1, 2, 5, 10, 20, 50... from `first` until `last` is covered.
std::vector<double> buckets(double first, double last) {
  std::vector<double> bounds;
  for (int decade = 1; bounds.empty() || bounds.back() < last; decade *= 10) {
    for (const int step : {1, 2, 5}) bounds.push_back(first * step * decade);
  }
  return bounds;
}

std::vector<double> step_buckets() {
  std::vector<double> bounds;
  for (size_t i = 0; i + 1 < EngineStats().steps_by_size.size(); ++i) bounds.push_back(1 << i);
  return bounds;
}

void raise_to(Counter& counter, int64_t total) { counter.Increment(static_cast<double>(total) - counter.Value()); }

}  // namespace

struct Metrics::State {
  State(const ServedModel& model, const Generator& replica, prometheus::Registry& shared, int index)
      : generator(replica),
        among_replicas(&replica != &model.generator),
        labels{{"model_name", to_valid_utf8(model.options.model_names.front())}, {"engine", std::to_string(index)}},
        registry(shared),
        adapter_slots(model.adapter_slots) {}

  // A name is one of vLLM's unless it has a prefix.
  static std::string full(const std::string& name) { return contains(name, ":") ? name : "vllm:" + name; }

  Gauge& gauge(const std::string& name, const std::string& help) {
    return prometheus::BuildGauge().Name(full(name)).Help(help).Register(registry).Add(labels);
  }

  prometheus::Family<Counter>& counters(const std::string& name, const std::string& help) {
    return prometheus::BuildCounter().Name(full(name)).Help(help).Register(registry);
  }

  Counter& counter(const std::string& name, const std::string& help) { return counters(name, help).Add(labels); }

  Histogram& histogram(const std::string& name, const std::string& help) {
    return histogram(
        name, help,
        name.ends_with("seconds") ? buckets(0.001, 1000) : buckets(1, std::min(generator.max_context(), 100'000'000)));
  }

  Histogram& histogram(const std::string& name, const std::string& help, const std::vector<double>& bounds) {
    return prometheus::BuildHistogram().Name(full(name)).Help(help).Register(registry).Add(labels, bounds);
  }

  Counter& finished(std::string_view reason) {
    Labels with_reason = labels;
    with_reason["finished_reason"] = reason;
    return finishes.Add(with_reason);
  }

  // They exist only with speculative decoding.
  void raise_draft_counters(const std::string& verb, const std::vector<int64_t>& by_position) {
    const std::string name = fmt::format("spec_decode_num_{}_tokens", verb);
    raise_to(counter(name + "_total", fmt::format("Drafts that were {}.", verb)),
             std::reduce(by_position.begin(), by_position.end()));
    for (size_t position = 0; position < by_position.size(); ++position) {
      Labels with_position = labels;
      with_position["position"] = std::to_string(position);
      raise_to(counters(name + "_per_pos_total", "The same, by their place in a step.").Add(with_position),
               by_position[position]);
    }
  }

  // As in vLLM, the labels say it all, and the value is the time.
  void show_adapters(const EngineStats& stats) {
    auto& family =
        prometheus::BuildGauge().Name(full("lora_requests_info")).Help("Adapters in use.").Register(registry);
    if (adapters != nullptr) family.Remove(adapters);
    const auto joined = [](const auto& names) { return to_valid_utf8(fmt::format("{}", fmt::join(names, ","))); };
    Labels own = labels;
    own["max_lora"] = std::to_string(adapter_slots);
    own["running_lora_adapters"] = joined(stats.running_adapters);
    own["waiting_lora_adapters"] = joined(stats.waiting_adapters);
    adapters = &family.Add(own);
    adapters->SetToCurrentTime();
  }

  const Generator& generator;
  bool among_replicas;
  Labels labels;
  prometheus::Registry& registry;
  int adapter_slots;
  Gauge* adapters = nullptr;

  Gauge& running = gauge("num_requests_running", "Sequences in the running batch.");
  Gauge& waiting = gauge("num_requests_waiting", "Sequences that wait for their turn.");
  Gauge& cache_usage = gauge("kv_cache_usage_perc", "The share of the KV cache in use, from 0 to 1.");
  Counter& prompt_tokens = counter("prompt_tokens_total", "Prompt tokens read.");
  Counter& output_tokens = counter("generation_tokens_total", "Tokens generated.");
  prometheus::Family<Counter>& finishes = counters("request_success_total", "Sequences ended, by reason.");
  Counter& prefix_queries = counter("prefix_cache_queries_total", "Tokens looked up in the prefix cache.");
  Counter& prefix_hits = counter("prefix_cache_hits_total", "Tokens found in the prefix cache.");
  Counter& host_queries =
      counter("external_prefix_cache_queries_total", "Tokens that the device's prefix cache lacked.");
  Counter& host_hits = counter("external_prefix_cache_hits_total", "Those of them that were found in host memory.");
  Counter& preemptions = counter("num_preemptions_total", "Sequences set aside for lack of cache.");
  Histogram& first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.");
  Histogram& token_gap = histogram("inter_token_latency_seconds", "From one token to the next.");
  Histogram& mean_gap = histogram("request_time_per_output_token_seconds", "A sequence's mean time between tokens.");
  Histogram& total_time = histogram("e2e_request_latency_seconds", "From arrival to the last token.");
  Histogram& queue_time = histogram("request_queue_time_seconds", "Time spent waiting to start.");
  Histogram& prefill_time = histogram("request_prefill_time_seconds", "From the start to the first token.");
  Histogram& decode_time = histogram("request_decode_time_seconds", "From the first token to the last.");
  Histogram& run_time = histogram("request_inference_time_seconds", "From the start to the last token.");
  Histogram& prompt_length = histogram("request_prompt_tokens", "A sequence's prompt tokens.");
  Histogram& output_length = histogram("request_generation_tokens", "A sequence's generated tokens.");
  Histogram& longest_output = histogram("request_max_num_generation_tokens", "A request's longest output.");
  Histogram& step_size = histogram("iteration_tokens_total", "Tokens in one step of the engine.", step_buckets());
  Gauge& loaded = gauge("nibble:model_loaded", "1 while the model is in memory.");
  Counter& loads = counter("nibble:model_loads_total", "Times that the model was loaded.");
  Counter& prefilled = counter("nibble:prefill_tokens_total", "Prompt tokens computed, counted step by step.");
  Gauge& prefill_left = gauge("nibble:prefill_tokens_left", "Tokens still to compute of the prompts in progress.");

  EngineStats scraped;
  double logged_prefill_tokens = 0;
  double logged_output_tokens = 0;
};

MetricsPage::MetricsPage() : registry_(std::make_shared<prometheus::Registry>()) {}

void MetricsPage::count_response(std::string_view route, int status) {
  prometheus::BuildCounter()
      .Name("nibble:http_requests_total")
      .Help("Requests that have ended, by route and HTTP status.")
      .Register(*registry_)
      .Add({{"route", std::string(route)}, {"status", std::to_string(status)}})
      .Increment();
}

std::string MetricsPage::text() const { return prometheus::TextSerializer().Serialize(registry_->Collect()); }

Metrics::Metrics(const ServedModel& model, const Generator& replica, MetricsPage& page)
    : state_(std::make_unique<State>(model, replica, *page.registry_, page.engines_++)) {
  for (const char* reason : {"stop", "length", "abort", "error"}) state_->finished(reason);
  const Labels cache = {{"block_size", std::to_string(model.cache_page_tokens)},
                        {"num_gpu_blocks", std::to_string(model.cache_pages)},
                        {"engine", state_->labels.at("engine")}};
  prometheus::BuildGauge()
      .Name("vllm:cache_config_info")
      .Help("The KV cache's layout.")
      .Register(state_->registry)
      .Add(cache)
      .Set(1);
}

Metrics::~Metrics() = default;

void Metrics::first_output(int64_t prompt_tokens, double seconds) {
  state_->prompt_tokens.Increment(static_cast<double>(prompt_tokens));
  state_->first_token.Observe(seconds);
}

void Metrics::token(double gap) {
  state_->output_tokens.Increment();
  if (gap >= 0) state_->token_gap.Observe(gap);
}

void Metrics::sequence_finished(const SequenceRecord& record) {
  const auto outputs = static_cast<double>(record.output_tokens);
  const double decode = record.last_token_at - record.first_token_at;
  const double prefill = std::max(0.0, record.first_token_at - record.started_at);
  state_->finished(record.cut_short ? "length" : "stop").Increment();
  state_->total_time.Observe(record.last_token_at);
  state_->queue_time.Observe(record.queued_for);
  state_->prefill_time.Observe(prefill);
  state_->decode_time.Observe(decode);
  state_->run_time.Observe(prefill + decode);
  if (outputs > 1) state_->mean_gap.Observe(decode / (outputs - 1));
  state_->prompt_length.Observe(static_cast<double>(record.prompt_tokens));
  state_->output_length.Observe(outputs);
}

void Metrics::sequence_failed(bool by_client) { state_->finished(by_client ? "abort" : "error").Increment(); }

void Metrics::request_finished(int64_t longest_output) {
  state_->longest_output.Observe(static_cast<double>(longest_output));
}

void Metrics::refresh() {
  const EngineStats stats = state_->generator.stats();
  state_->loaded.Set(stats.loaded ? 1 : 0);
  raise_to(state_->loads, stats.loads);
  raise_to(state_->prefilled, stats.prefill_tokens);
  state_->prefill_left.Set(static_cast<double>(stats.prefill_left));
  state_->running.Set(stats.running);
  state_->waiting.Set(stats.waiting);
  state_->cache_usage.Set(stats.cache_usage);
  if (state_->adapter_slots != 0) state_->show_adapters(stats);
  raise_to(state_->prefix_queries, stats.prefix_queried_tokens);
  raise_to(state_->prefix_hits, stats.prefix_hit_tokens);
  raise_to(state_->host_queries, stats.prefix_queried_tokens - stats.prefix_hit_tokens);
  raise_to(state_->host_hits, stats.host_hit_tokens);
  raise_to(state_->preemptions, stats.preemptions);
  if (stats.encoded_images != 0) {
    raise_to(state_->counter("encoded_images_total", "Images, or their tiles, that went through the vision tower."),
             stats.encoded_images);
  }
  if (const DraftStats& drafts = stats.drafts; !drafts.verified.empty()) {
    raise_to(state_->counter("spec_decode_num_drafts_total", "Steps of a sequence that had drafts."),
             drafts.verified.front());
    raise_to(state_->counter("spec_decode_num_draft_tokens_total", "Tokens drafted."),
             std::reduce(drafts.verified.begin(), drafts.verified.end()));
    state_->raise_draft_counters("verified", drafts.verified);
    state_->raise_draft_counters("accepted", drafts.accepted);
  }
  const EngineStats before = std::exchange(state_->scraped, stats);
  std::vector<double> new_steps(stats.steps_by_size.size());
  std::ranges::transform(stats.steps_by_size, before.steps_by_size, new_steps.begin(), std::minus());
  state_->step_size.ObserveMultiple(new_steps, static_cast<double>(stats.step_tokens - before.step_tokens));
}

void Metrics::log_activity(double seconds, bool with_name) {
  const auto rate = [&](double total, double& logged) { return (total - std::exchange(logged, total)) / seconds; };
  const EngineStats stats = state_->generator.stats();
  const double prompt_rate = rate(static_cast<double>(stats.prefill_tokens), state_->logged_prefill_tokens);
  const double output_rate = rate(state_->output_tokens.Value(), state_->logged_output_tokens);
  if (prompt_rate == 0 && output_rate == 0 && stats.running == 0) return;
  const std::string progress = stats.prefill_left == 0
                                   ? ""
                                   : fmt::format(" (prefill at {} of {} tokens)",
                                                 stats.prefill_length - stats.prefill_left, stats.prefill_length);
  std::string name = with_name ? printable(state_->labels.at("model_name")) + ": " : "";
  if (state_->among_replicas) name = fmt::format("replica {}: ", state_->labels.at("engine"));
  log_info("{}prompt {:.1f} tokens/s{}, generation {:.1f} tokens/s, {} running, {} waiting, KV cache {:.1f}% full",
           name, prompt_rate, progress, output_rate, stats.running, stats.waiting, 100 * stats.cache_usage);
}

}  // namespace nibble
