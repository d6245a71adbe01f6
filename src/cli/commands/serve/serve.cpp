#include <fmt/ranges.h>
#include <malloc.h>

#include <cstdlib>
#include <deque>
#include <nlohmann/json.hpp>
#include <ranges>

#include "base/log/log.h"
#include "base/numbers.h"
#include "base/stopwatch.h"
#include "cli/commands/check/inspection.h"
#include "cli/commands/check/precision_map.h"
#include "cli/commands/commands.h"
#include "cli/commands/serve/server_process.h"
#include "cli/devices.h"
#include "cli/running_model.h"
#include "cli/startup.h"

namespace nibble {
namespace {

// All that is known of a model before its weights are loaded, and stays when they leave.
struct OpenedModel {
  explicit OpenedModel(const Options& given)
      : options(given),
        files(find_model(options)),
        report{.model = options.api.model_root, .plan = plan_or_refuse(files.folder, options)},
        defaults(generation_defaults(files.folder, options.text)),
        text(tokenizer_folder(files.folder, options), options.text.chat) {
    if (!options.text.skip_tokenizer) text.require_tokenizer();
    if (plan.spec->task.kind == ModelTask::generate && !text.template_fault().empty()) {
      log_warning("{}", text.template_fault());
    }
    if (plan.spec->task.kind != ModelTask::generate) return;
    report.parsers = chosen_parsers(text, options.text.chat);
    log_info("parsers of {}: {}", printable(options.api.model_names.front()), report.parsers->text());
  }

  ServedModel served_by(Generator& generator, const MemoryPlan& memory, std::string device) {
    report.memory = memory;
    report.device = std::move(device);
    report.replicas = options.model.placement.replicas;
    ServedModel served{.generator = generator,
                       .text = text,
                       .options = options.api,
                       .task = plan.spec->task,
                       .defaults = defaults,
                       .max_new_tokens_cap = max_new_tokens_cap(defaults, options.text),
                       .cache_page_tokens = kPageTokens,
                       .cache_pages = memory.pages,
                       .describe_plan = [this] { return described_plan(); },
                       .adapter_slots = memory.adapter_slots,
                       .images = image_input(plan, memory, options)};
    for (size_t index = 0; const auto& [name, path] : plan.options.adapters.listed) {
      served.adapters.push_back({name, path, plan.adapters.listed[index++]});
    }
    if (plan.options.adapters.expects_more) {
      served.open_adapter = [this](const std::string& name, const std::string& path) {
        return ServedAdapter{name, path, open_adapter(plan, {name, path})};
      };
    }
    return served;
  }

  // Made when it is first wanted, as going through every expert would slow the launch.
  const Json& described_plan() {
    if (document.is_null()) {
      document = document_of(report);
      document["matrices"] = matrix_precisions(plan);
    }
    return document;
  }

  const Options& options;
  ModelHeaders files;
  CheckReport report;
  const LoadPlan& plan = report.plan;
  GenerationDefaults defaults;
  ChatModel text;
  Json document;
};

void log_loaded(std::string_view name, const LoadPlan& plan, RunningModel& model, const Stopwatch& since) {
  const MemoryPlan& memory = model.memory();
  const size_t ranks = plan.options.ranks;
  const RankMemory first = first_ranks(memory);
  for (size_t stage = 0; stage < memory.stages.size() && memory.pipelined(); ++stage) {
    log_info("{}, with {} of weights", describe_stage(memory, stage),
             format_bytes(memory.ranks[stage * ranks].weights));
  }
  int64_t host_cache = 0;
  for (const RankMemory& rank : memory.ranks) host_cache += rank.host_cache;
  if (host_cache != 0) log_info("the prefix cache has {} in host memory", format_bytes(host_cache));
  if (const size_t replicas = model.generator().replicas().size(); replicas > 1) {
    log_info("{} replicas share the requests, and the figures here are for one", replicas);
  }
  log_info(
      "loaded {} ({}{}) on {}{} in {:.2f} s: {} of weights, {} of KV cache, a context of {} tokens, and room for {} "
      "of that length",
      printable(name), plan.quantization,
      plan.options.quantize || plan.options.quantize_rest ? ", quantized at load" : "", model.backend().name(),
      ranks > 1 ? fmt::format(" as rank 0 of {}", ranks) : "", since.seconds(), format_bytes(first.weights),
      format_bytes(first.cache), memory.limits.context, counted(memory.max_concurrency(), "sequence"));
}

// Unloading a model waits for its engine's thread, which may be stuck in a step, and a busy worker still uses it.
int serve_until_stopped(Server& server, const ServerOptions& options, std::span<const ServedModel> models,
                        size_t request_memory) {
  log_info("requests may hold {} of memory in all", format_bytes(static_cast<int64_t>(request_memory)));
  if (options.web_page && server.url().starts_with("http")) log_info("chat in a browser at {}/", server.url());
  if (server.serve(models, request_memory) == Shutdown::engine_failed) exit_now(EXIT_FAILURE);
  if (server.is_busy()) exit_now(EXIT_SUCCESS);
  exit_soon(EXIT_SUCCESS);
  return EXIT_SUCCESS;
}

int serve_one(Server& server, const Options& options) {
  const Stopwatch startup;
  OpenedModel opened(options);
  RunningModel model(opened.plan, options.model);
  log_loaded(opened.plan.spec->family, opened.plan, model, startup);
  // A CPU's caches take their memory only as they fill.
  int64_t untouched = 0;
  for (size_t index = 0; const RankMemory& rank : model.memory().ranks) {
    if (model.memory().stages[index++ / options.model.plan.ranks].budget.gpu) continue;
    untouched += (rank.cache + rank.host_cache) * options.model.placement.replicas;
  }
  const ServedModel served = opened.served_by(model.generator(), model.memory(), model.backend().name());
  return serve_until_stopped(server, options.server, {&served, 1}, memory_for_requests(untouched));
}

// Weights that were used in place are still resident, and the allocator keeps what was freed.
void give_back_memory(const LoadPlan& plan) {
  if (plan.store) plan.store->evict();
  malloc_trim(0);
}

SwappedModel swapped(const OpenedModel& opened, const DeviceShares::Share& share) {
  const std::string& name = opened.options.api.model_names.front();
  auto load = [&name, &plan = opened.plan, options = share.options]() mutable {
    const Stopwatch loading;
    const std::shared_ptr<RunningModel> model(new RunningModel(plan, options), [&plan](RunningModel* leaving) {
      delete leaving;
      give_back_memory(plan);
    });
    log_loaded(name, plan, *model, loading);
    options.seed = mix_bits(options.seed.value_or(0) + 1);  // or each load would repeat the samples of the last
    return std::shared_ptr<Generator>(model, &model->generator());
  };
  return {name, share.bytes, share.memory.limits.context, opened.plan.spec->vocab, share.options.priority_scheduling,
          load};
}

int serve_several(Server& server, const Options& options) {
  std::deque<OpenedModel> opened;
  std::vector<const LoadPlan*> plans;
  for (const Options& listed : options.models) {
    try {
      plans.push_back(&opened.emplace_back(listed).plan);
    } catch (const Error& error) {
      fail("{}: {}", printable(listed.api.model_root), error.what());
    }
  }
  DeviceShares devices = share_devices(options, plans);
  std::vector<SwappedModel> models;
  int64_t host_bytes = 0;
  for (size_t index = 0; index < opened.size(); ++index) {
    host_bytes += BytesByDevice(devices.shares[index].bytes)[kHostDevice];
    models.push_back(swapped(opened[index], devices.shares[index]));
  }
  const size_t request_memory = memory_for_requests(std::min(host_bytes, devices.capacity[kHostDevice]));
  ModelSwapper swapper(std::move(models), devices.capacity);
  std::vector<ServedModel> served;
  served.reserve(opened.size());
  for (size_t index = 0; index < opened.size(); ++index) {
    const DeviceShares::Share& share = devices.shares[index];
    const std::string device = fmt::format("{}", fmt::join(std::views::keys(share.bytes), ", "));
    served.push_back(opened[index].served_by(swapper.generator(index), share.memory, device));
  }
  return serve_until_stopped(server, options.server, served, request_memory);
}

}  // namespace

int serve(const Options& options) {
  Server server(options.server);
  return options.models.empty() ? serve_one(server, options) : serve_several(server, options);
}

}  // namespace nibble
