#include "cli/flags/groups/adapter_flags.h"

#include "base/strings.h"

namespace nibble {
namespace {

AdapterSource parse_source(const std::string& text) {
  AdapterSource source;
  if (trim(text).starts_with('{')) {
    const Config object = parse_json_flag("--lora-modules", text);
    if (object["name"].is_text() && object["path"].is_text()) source = {object["name"].text(), object["path"].text()};
  } else if (const size_t sign = text.find('='); sign != std::string::npos) {
    source = {text.substr(0, sign), text.substr(sign + 1)};
  }
  if (source.name.empty() || source.path.empty()) {
    fail_usage(R"(--lora-modules has '{}', but takes NAME=PATH or {{"name": NAME, "path": PATH}})", printable(text));
  }
  return source;
}

}  // namespace

void AdapterFlags::add_to(Flags& flags, AdapterOptions& options) {
  flags.group("LoRA adapters");
  flags.list("--lora-modules", Arity::many, "NAME=PATH...", "PEFT folders or Hub ids, each served as a model",
             [&](const Flags::Values& values) {
               options.listed.clear();
               for (const std::string& text : values) {
                 if (!text.empty() && text != "None") options.listed.push_back(parse_source(text));
               }
             });
  flags.enables("--enable-lora", "With VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, keep room for more", enabled_);
  flags.number("--max-loras", "Adapters in a step, beside the base (those listed, up to 8)", options.slots, 1,
               kMaxAdapterSlots);
  flags.number("--max-lora-rank", "The highest rank (16, or that of those listed)", options.max_rank, 1, kMaxLoraRank);
  flags.texts("--lora-target-modules", "NAME", "Keep room only in these, such as q_proj (all)", options.modules);
}

void AdapterFlags::apply(Options& options) const {
  AdapterOptions& adapters = options.model.plan.adapters;
  const Command command = options.command;
  const bool may_expect = command == Command::serve || command == Command::check || command == Command::bench;
  adapters.expects_more = may_expect && options.server.adapter_routes && (enabled_ || !adapters.listed.empty());
  if (enabled_ && adapters.listed.empty() && !adapters.expects_more) {
    options.notes.emplace_back(
        "--enable-lora has no effect without --lora-modules or VLLM_ALLOW_RUNTIME_LORA_UPDATING=1");
  }
  if (!adapters.listed.empty() && (command == Command::compare || writes_checkpoint(command))) {
    fail_usage("--lora-modules is for serve, run, check and bench. This command takes no adapters");
  }
  if (adapters.listed.size() > 1 && command == Command::run) {
    fail_usage("--lora-modules lists {} adapters, but run answers with one", adapters.listed.size());
  }
  for (const AdapterSource& source : adapters.listed) {
    if (std::ranges::count(adapters.listed, source.name, &AdapterSource::name) > 1 ||
        std::ranges::count(options.api.model_names, source.name) != 0) {
      fail_usage("two models are named {}. Give each of --lora-modules a name of its own", printable(source.name));
    }
  }
}

}  // namespace nibble
