#include "cli/commands/check/inspection.h"

#include "base/os/topology.h"
#include "base/strings.h"
#include "cli/devices.h"
#include "cli/startup.h"
#include "plan/deep_check.h"
#include "text/reply/markup.h"

namespace nibble {
namespace {

// Parsing a large tokenizer takes longer than all the rest, so its last bytes have to show that it is whole.
bool looks_whole(const std::filesystem::path& tokenizer) {
  constexpr uintmax_t kLargeBytes = 1 << 20;
  std::error_code error;
  if (std::filesystem::file_size(tokenizer, error) < kLargeBytes || error) return false;
  const MappedFile file(tokenizer);
  return trim_right(file.text()).ends_with("}");
}

void check_text(const ModelHeaders& headers, const Options& options, CheckReport& report) {
  LoadPlan& plan = report.plan;
  const GenerationDefaults defaults = settle_generation_defaults(headers.folder, options.text);
  for (const auto& [key, note] : defaults.unapplied) plan.findings.notes.add(note, key);
  const std::filesystem::path folder = tokenizer_folder(headers.folder, options);
  const bool on_trust = !options.check.deep && folder == headers.folder &&
                        (headers.tokenizer_on_hub || looks_whole(folder / "tokenizer.json"));
  const ChatModel text(folder, options.text.chat, !on_trust);
  if (plan.spec->task.kind == ModelTask::generate && !text.template_fault().empty()) {
    plan.findings.notes.add(text.template_fault());
  }
  if (plan.spec->task.kind == ModelTask::generate) report.parsers = chosen_parsers(text, options.text.chat, on_trust);
  if (on_trust || options.text.skip_tokenizer) return;
  if (const int tokens = text.tokenizer().size(); folder != headers.folder && tokens > plan.spec->vocab) {
    plan.findings.notes.add(fmt::format("--tokenizer has {} tokens and the model only {}, so it may be another model's",
                                        tokens, plan.spec->vocab));
  }
}

std::string device_name(const Placement& placement) {
  if (!placement.unequal_memory.empty()) return "GPUs of unequal memory";
  try {
    return find_device(placement).name;
  } catch (const Error& error) {
    fail("{}. --device-memory answers for a GPU that is not in this machine", error.what());
  }
}

}  // namespace

ChosenParsers chosen_parsers(const ChatModel& text, const ChatOptions& options, bool vocabulary_unread) {
  const auto known = [&](std::string_view chosen, const std::string& given) -> std::optional<std::string> {
    if (chosen == "none" && given.empty() && vocabulary_unread) return std::nullopt;
    return std::string(chosen);
  };
  return {known(text.markup().call_parser, options.tool_call_parser),
          known(text.markup().reasoning_parser, options.reasoning_parser)};
}

void inspect(const ModelHeaders& headers, const Options& options, CheckReport& report) {
  PlanOptions planning = plan_options(headers.folder, options, options.check.deep);
  if (headers.tokenizer_on_hub) planning.task.find_tokens = nullptr;
  report.plan = plan_load(headers.folder, planning);
  LoadPlan& plan = report.plan;
  Findings& findings = plan.findings;
  // The ranks of mpirun may be on other machines, whose memory is not known here.
  const bool knows_memory = options.command == Command::check || !find_mpi_launch();
  if (findings.ok() && knows_memory) {
    findings.attempt([&] {
      const Placement& placement = options.model.placement;
      report.device = device_name(placement);
      report.replicas = placement.replicas;
      report.memory = plan_memory_alone(plan, options.model, findings);
    });
  }
  if (!plan.binding) return;
  findings.attempt([&] { check_server_options(options.server); });
  if (options.command != Command::bench) findings.attempt([&] { check_text(headers, options, report); });
  if (options.check.deep && !plan.options.random_weights) {
    ThreadPool pool(options.model.placement.all_threads());
    for (const LoadPlan* part : {&plan, plan.drafter.get(), plan.tower.get()}) {
      if (part != nullptr && part->binding) check_values(*part->spec, *part->binding, pool, findings);
    }
  }
}

}  // namespace nibble
