#include <algorithm>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>

#include "base/numbers.h"
#include "base/os/limits.h"
#include "cli/commands/commands.h"
#include "cli/devices.h"
#include "cli/running_model.h"
#include "cli/startup.h"
#include "plan/lowering.h"
#include "plan/program/bytes_read.h"

namespace nibble {
namespace {

constexpr int kWarmSteps = 4;  // of the full batch, which a GPU spends on recording its graph
constexpr int kMinStepTokens = 256;

// Early sequences decode while later ones are still in prefill, so they need room for that too.
int decode_allowance(const Options& options, int batch, int depth, int step_tokens) {
  const Speculation& speculation = options.model.plan.speculation;
  const int drafts = speculation && speculation.drafts == 0 ? kMaxDrafts : speculation.drafts;
  const int prefill_rows = std::max((step_tokens - batch) / (speculation ? 2 : 1), 1);
  return (1 + drafts) * (options.bench.decode_tokens + kWarmSteps + 2 +
                         static_cast<int>(int64_t{batch - 1} * depth / prefill_rows + 1));
}

struct DecodeRate {
  double tokens_per_second = 0;
  double steps_per_second = 0;

  bool operator<(const DecodeRate& other) const { return tokens_per_second < other.tokens_per_second; }
};

template <class Measure>
auto median_of(int repeats, const Measure& measure) {
  std::vector<decltype(measure())> values(repeats);
  std::ranges::generate(values, measure);
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

// By all the ranks, and without a device's padding.
double bytes_per_step(const LoadPlan& plan, RunningModel& model, int batch, int depth) {
  double bytes = 0;
  for (int rank = 0; rank < plan.options.ranks; ++rank) {
    bytes += bytes_read(lower(plan, {rank}), model.backend().costs(), batch, depth, model.head_share_read());
  }
  return bytes;
}

class Meter {
 public:
  Meter(Generator& generator, const Options& options, int step_tokens, const AdapterPlan& adapters)
      : generator_(generator), options_(options), step_tokens_(step_tokens), adapters_(adapters.listed) {}

  double seconds_to_first_token(int prompt_tokens) {
    std::promise<std::string> finished;
    Request request = random_request(prompt_tokens, 1);
    const Stopwatch stopwatch;
    generator_.submit(std::move(request), [&](Progress progress) { finished.set_value(std::move(progress.error)); });
    if (const std::string error = finished.get_future().get(); !error.empty()) throw Error(error);
    return stopwatch.seconds();
  }

  // Timed by the sequence that starts last, so that every step has the whole batch.
  DecodeRate decode_rate(int batch, int depth) {
    struct Timing {
      std::promise<std::string> finished;
      bool over = false;
      int steps = 0;
      int64_t tokens = 0;
      Stopwatch stopwatch;
      double seconds = 0;
    };
    const auto timing = std::make_shared<Timing>();
    const auto listen = [timing, timed = options_.bench.decode_tokens](bool last, const Progress& progress) {
      if (timing->over) return;
      if (timing->steps >= kWarmSteps) ++timing->tokens;
      if (last && !progress.drafted && ++timing->steps == kWarmSteps) timing->stopwatch = {};
      timing->seconds = timing->stopwatch.seconds();
      timing->over = timing->steps == kWarmSteps + timed || progress.finish;
      if (!timing->over) return;
      const bool cut_short = timing->steps < kWarmSteps + timed && progress.error.empty();
      timing->finished.set_value(cut_short ? "the KV cache or --max-num-seqs cannot hold that batch at that depth"
                                           : progress.error);
    };
    std::vector<Request> requests;
    requests.reserve(batch);
    for (int i = 0; i < batch; ++i) {
      requests.push_back(random_request(depth, decode_allowance(options_, batch, depth, step_tokens_)));
    }
    std::vector<RequestId> ids;
    ids.reserve(batch);
    for (Request& request : requests) {
      ids.push_back(generator_.submit(std::move(request), [listen, last = std::ssize(ids) + 1 == batch](
                                                              const Progress& progress) { listen(last, progress); }));
    }
    const std::string error = timing->finished.get_future().get();
    for (const RequestId id : ids) generator_.cancel(id);
    if (!error.empty()) throw Error(error);
    seconds_to_first_token(1);  // waits out the step in flight
    return {static_cast<double>(timing->tokens) / timing->seconds, options_.bench.decode_tokens / timing->seconds};
  }

 private:
  Request random_request(int prompt_tokens, int max_tokens) {
    Request request{.max_tokens = max_tokens,
                    .sampling = {.temperature = options_.bench.temperature, .top_p = options_.bench.top_p}};
    for (int i = 0; i < prompt_tokens; ++i) {
      request.prompt.push_back(static_cast<int32_t>(mix_bits(++draws_) % generator_.vocab_size()));
    }
    if (!adapters_.empty()) request.adapter = adapters_[requests_++ % adapters_.size()];
    return request;
  }

  Generator& generator_;
  const Options& options_;
  int step_tokens_;
  std::span<const std::shared_ptr<const Adapter>> adapters_;  // requests take them in turn
  size_t requests_ = 0;
  uint64_t draws_ = 0;
};

void print_table(const Json& report) {
  const auto bytes = [&](const char* key) { return format_bytes(report[key].get<int64_t>()); };
  std::cout << fmt::format(
      "device       {}\nload         {:.2f} s, first token at {:.2f} s\nweights      {} in memory, {} stored\n",
      report["device"].get<std::string>(), report["load_seconds"].get<double>(),
      report["first_token_seconds"].get<double>(), bytes("weight_memory_bytes"), bytes("weight_bytes"));
  std::cout << fmt::format(
      "peak memory  {} on the host{}\n", bytes("peak_host_bytes"),
      report.contains("peak_gpu_bytes")
          ? fmt::format(", {} on the GPU with {} of KV cache", bytes("peak_gpu_bytes"), bytes("cache_bytes"))
          : "");
  std::cout << fmt::format("bandwidth    {:.1f} GB/s, reading\n\n{:9}{:>7}{:>9}{:>12}{:>22}{:>16}\n",
                           report["read_bytes_per_second"].get<double>() / 1e9, "", "batch", "tokens", "tokens/s",
                           "share of bandwidth", "tokens a step");
  for (const Json& row : report["prefill"]) {
    std::cout << fmt::format("{:9}{:7}{:9}{:12.1f}\n", "prefill", 1, row["tokens"].get<int>(),
                             row["tokens_per_second"].get<double>());
  }
  for (const Json& row : report["decode"]) {
    std::cout << fmt::format("{:9}{:7}{:9}{:12.1f}{:21.0f}%{:16.2f}\n", "decode", row["batch"].get<int>(),
                             row["depth"].get<int>(), row["tokens_per_second"].get<double>(),
                             100 * row["bandwidth_share"].get<double>(), row["tokens_per_step"].get<double>());
  }
}

}  // namespace

void size_for_bench(Options& options) {
  const BenchOptions& bench = options.bench;
  MemoryOptions& memory = options.model.memory;
  int64_t context = 2;
  int sequences = 1;
  for (const int tokens : bench.prompt_tokens) context = std::max<int64_t>(context, tokens + 1);
  for (const int batch : bench.batches) {
    sequences = std::max(sequences, batch);
    const int step_tokens = memory.step_tokens != 0 ? memory.step_tokens : kMinStepTokens + batch;
    for (const int depth : bench.depths) {
      context = std::max<int64_t>(context, int64_t{depth} + decode_allowance(options, batch, depth, step_tokens));
    }
  }
  if (memory.context == 0) memory.context = std::min<int64_t>(context, Config::kMaxSize);
  if (memory.sequences == 0) memory.sequences = sequences;
  memory.allow_long_context = true;
  options.model.prefix_caching = false;
  options.model.paces_steps = false;  // a batch is to start as soon as it can
}

int bench(const Options& options) {
  const BenchOptions& bench = options.bench;
  const ModelHeaders files = find_model(options);
  const std::filesystem::path& folder = files.folder;
  const Stopwatch launch;
  const LoadPlan plan = plan_or_refuse(folder, options);
  RunningModel model(plan, options.model);
  const MemoryPlan& memory = model.memory();
  Json report = {{"device", model.backend().name()},
                 {"load_seconds", launch.seconds()},
                 {"prefill", Json::array()},
                 {"decode", Json::array()}};
  Meter meter(model.generator(), options, memory.limits.tokens, plan.adapters);
  meter.seconds_to_first_token(1);
  report["first_token_seconds"] = launch.seconds();
  for (int slot = 1; slot < plan.adapters.slots; ++slot) meter.seconds_to_first_token(1);  // which loads an adapter

  for (const int tokens : bench.prompt_tokens) {
    const double seconds = median_of(bench.repeats, [&] { return meter.seconds_to_first_token(tokens); });
    report["prefill"].push_back({{"tokens", tokens}, {"tokens_per_second", tokens / seconds}});
  }
  for (const int batch : bench.batches) {
    for (const int depth : bench.depths) {
      const DecodeRate rate = median_of(bench.repeats, [&] { return meter.decode_rate(batch, depth); });
      const double bytes = bytes_per_step(plan, model, batch, depth + kWarmSteps + bench.decode_tokens / 2);
      report["decode"].push_back({{"batch", batch},
                                  {"depth", depth},
                                  {"tokens_per_second", rate.tokens_per_second},
                                  {"tokens_per_step", rate.tokens_per_second / rate.steps_per_second / batch},
                                  {"bytes_per_second", bytes * rate.steps_per_second}});
    }
  }

  report["weight_bytes"] = plan.binding->stored_bytes;
  report["weight_memory_bytes"] = first_ranks(memory).weights;
  report["cache_bytes"] = first_ranks(memory).cache;
  report["planned_bytes"] = first_ranks(memory).total();
  report["peak_host_bytes"] = peak_resident_memory();
  if (memory.budget.gpu) report["peak_gpu_bytes"] = model.backend().memory().total - model.backend().memory().free;
  // Last, as its buffer would count towards the peak.
  const double bandwidth = model.backend().measure_read_bandwidth();
  report["read_bytes_per_second"] = bandwidth;
  for (Json& row : report["decode"]) {
    row["bandwidth_share"] = row["bytes_per_second"].get<double>() / bandwidth / plan.options.ranks;
  }

  if (options.json) {
    std::cout << to_json_report(report);
  } else {
    print_table(report);
  }
  return 0;
}

}  // namespace nibble
