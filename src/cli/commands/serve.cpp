#include <cstdlib>

#include "base/log/log.h"
#include "base/stopwatch.h"
#include "cli/commands/commands.h"
#include "cli/commands/server_process.h"
#include "cli/startup.h"

namespace nibble {

int serve(const Options& options) {
  const Stopwatch startup;
  ServerOptions server_options = options.server;
  server_options.model_root = options.model.location.model;
  if (server_options.model_names.empty()) server_options.model_names = {server_options.model_root};
  Server server(server_options);

  const ModelHeaders files = find_model(options);
  const std::filesystem::path& folder = files.folder;
  const LoadPlan plan = plan_or_refuse(folder, options.model);
  const GenerationDefaults defaults = generation_defaults(folder, options.text);
  const ChatModel text(tokenizer_folder(folder, options), options.text.chat);
  if (!options.text.skip_tokenizer) text.require_tokenizer();
  if (!text.template_fault().empty()) log_warning("{}", text.template_fault());

  RunningModel model(plan, options.model);
  const MemoryPlan& memory = model.memory();
  log_info(
      "loaded {} ({}) on {}{} in {:.2f} s: {} of weights, {} of KV cache, a context of {} tokens, and room for {} "
      "sequence{} of that length",
      plan.spec->family, plan.quantization, model.backend().name(),
      memory.ranks.size() > 1 ? fmt::format(" as rank 0 of {}", memory.ranks.size()) : "", startup.seconds(),
      format_bytes(memory.ranks.front().weights), format_bytes(memory.ranks.front().cache), memory.limits.context,
      memory.max_concurrency(), memory.max_concurrency() == 1 ? "" : "s");

  int64_t host_cache = 0;
  for (const RankMemory& rank : memory.ranks) host_cache += rank.cache;
  const ServedModel served{
      .generator = model.generator(),
      .text = text,
      .defaults = defaults,
      .max_new_tokens_cap = max_new_tokens_cap(defaults, options.text),
      .cache_page_tokens = kPageTokens,
      .cache_pages = memory.pages,
      .request_memory = memory_for_requests(options.model.placement.device == DeviceKind::cpu ? host_cache : 0)};
  log_info("requests may hold {} of memory in all", format_bytes(static_cast<int64_t>(served.request_memory)));

  // Unloading the model waits for the engine's thread, which may be stuck in a step, and a busy worker still uses it.
  if (server.serve(served) == Shutdown::engine_failed) exit_now(EXIT_FAILURE);
  if (server.is_busy()) exit_now(EXIT_SUCCESS);
  exit_soon(EXIT_SUCCESS);
  return EXIT_SUCCESS;
}

}  // namespace nibble
