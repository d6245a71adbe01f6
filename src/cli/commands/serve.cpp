#include "base/log.h"
#include "base/stopwatch.h"
#include "cli/commands/commands.h"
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

  const Shutdown shutdown = server.serve({.generator = model.generator(),
                                          .text = text,
                                          .defaults = defaults,
                                          .max_new_tokens_cap = max_new_tokens_cap(defaults, options.text),
                                          .cache_page_tokens = kPageTokens,
                                          .cache_pages = memory.pages});
  return shutdown == Shutdown::requested ? 0 : 1;
}

}  // namespace nibble
