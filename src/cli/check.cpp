#include <unistd.h>

#include <cstdlib>
#include <iostream>

#include "base/system.h"
#include "cli/check_report.h"
#include "cli/commands.h"
#include "cli/startup.h"
#include "plan/deep_check.h"

namespace nibble {
namespace {

void plan_memory_into(CheckReport& report, const ModelOptions& options) {
  const Placement& placement = options.placement;
  DeviceMemory memory;
  report.device = placement.device == DeviceKind::cpu
                      ? "a CPU"
                      : fmt::format("a GPU with {}", format_bytes(placement.device_memory));
  if (placement.device_memory == 0) {
    ThreadPool pool(1);
    try {
      const std::unique_ptr<Backend> backend =
          open_backend(placement.device, {.precision = placement.precision, .pool = &pool, .gpu = placement.gpu_of(0)});
      memory = backend->memory();
      report.device = backend->name();
    } catch (const Error& error) {
      fail("{}. --device-memory answers for a GPU that is not in this machine", error.what());
    }
  }
  report.memory =
      plan_memory(report.plan, *device_costs(placement.device, placement.precision),
                  memory_budget(placement, memory, 0, options.plan.ranks), options.memory, report.plan.findings);
}

// Parsing a large tokenizer takes longer than all the rest, so its last bytes have to show that it is whole.
bool looks_whole(const std::filesystem::path& tokenizer) {
  constexpr uintmax_t kLargeBytes = 1 << 20;
  std::error_code error;
  if (std::filesystem::file_size(tokenizer, error) < kLargeBytes || error) return false;
  const MappedFile file(tokenizer);
  return file.text().substr(0, file.text().find_last_not_of(" \t\r\n") + 1).ends_with("}");
}

void check_text(const ModelHeaders& headers, const Options& options) {
  generation_defaults(headers.folder, options.text);
  for (const std::string& file : {options.server.ssl_certfile, options.server.ssl_keyfile}) {
    if (!file.empty()) read_text_file(file);
  }
  const std::filesystem::path folder = tokenizer_folder(headers.folder, options);
  const ChatOptions& chat = options.text.chat;
  const bool has_flags =
      chat.content_format != "auto" ||
      !(chat.chat_template + chat.template_kwargs + chat.tool_call_parser + chat.reasoning_parser).empty();
  const bool not_fetched = headers.origin == ModelOrigin::hub_headers && options.text.tokenizer.empty();
  if (!options.check.deep && !has_flags && (not_fetched || looks_whole(folder / "tokenizer.json"))) return;
  const ChatModel text(folder, chat);
  if (!options.text.skip_tokenizer && !not_fetched) text.require_tokenizer();
}

void inspect(CheckReport& report, const ModelHeaders& headers, const Options& options) {
  report.plan = plan_load(headers.folder, options.model.plan);
  LoadPlan& plan = report.plan;
  Findings& findings = plan.findings;
  if (findings.ok()) findings.attempt([&] { plan_memory_into(report, options.model); });
  if (!plan.binding) return;
  findings.attempt([&] { check_text(headers, options); });
  if (options.check.deep && !plan.options.random_weights) {
    ThreadPool pool(options.model.placement.threads != 0 ? options.model.placement.threads : usable_cores());
    check_values(*plan.spec, *plan.binding, pool, findings);
  }
}

}  // namespace

int check(const Options& options) {
  CheckReport report{.model = options.model.location.model};
  ModelHeaders headers;
  const bool found = report.plan.findings.attempt([&] {
    headers = options.check.deep ? ModelHeaders{.folder = resolve_model(options.model.location)}
                                 : resolve_headers(options.model.location);
  });
  if (found) inspect(report, headers, options);
  for (const std::string& note : options.notes) report.plan.findings.notes.add(note);
  const bool colour = isatty(STDOUT_FILENO) != 0 && std::getenv("NO_COLOR") == nullptr;
  std::cout << (options.json ? to_json(report) : to_text(report, colour));
  return report.plan.findings.ok() ? 0 : 1;
}

}  // namespace nibble
