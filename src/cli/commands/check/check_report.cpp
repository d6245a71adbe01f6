#include "cli/commands/check/check_report.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "cli/commands/check/precision_map.h"
#include "cli/flags/values.h"
#include "plan/adapters/adapter.h"
#include "quant/encoding_choice.h"

namespace nibble {
namespace {

constexpr size_t kLineWidth = 100;

double bits_per_weight(const Binding& binding) {
  return 8 * static_cast<double>(binding.stored_bytes) / static_cast<double>(binding.parameters);
}

std::string describe_parameters(int64_t count) {
  const auto amount = static_cast<double>(count);
  if (amount >= 1e9) return fmt::format("{:.1f} B", amount / 1e9);
  return amount >= 1e6 ? fmt::format("{:.0f} M", amount / 1e6) : fmt::format("{}", count);
}

std::string describe_pooling(const ModelSpec& spec) {
  constexpr std::array kWays = {"the first token", "the last token", "the mean", "the maximum"};
  const char* way = kWays[static_cast<size_t>(spec.decoder.pooler->kind)];
  const TaskRules& task = spec.task;
  if (task.kind == ModelTask::score) {
    return fmt::format("scores, from {}{}", way, task.activation ? ", through a sigmoid" : "");
  }
  return fmt::format("embeddings of {} values, from {}{}", task.dimensions != 0 ? task.dimensions : task.width, way,
                     task.activation ? ", normalized" : "");
}

bool uses_w8a8(const LoadPlan& plan) {
  return plan.binding && plan.options.w8a8 && std::ranges::any_of(plan.binding->matrices, [](const auto& copies) {
           return std::ranges::any_of(copies, allows_w8a8);
         });
}

// Nothing if the model takes no images.
Json describe_images(const CheckReport& report) {
  if (!report.memory || report.memory->tower.max_tokens == 0) return {};
  const LoadPlan& tower = *report.plan.tower;
  const int tiles = tower.spec->tower->images.max_tiles;
  return {{"layers", tower.spec->decoder.layers.size()},
          {"parameters", tower.binding->parameters},
          {"weight_bytes", tower.binding->stored_bytes},
          {"workspace_bytes", report.memory->tower.workspace},
          {"max_tokens", report.memory->tower.max_tokens * (tiles == 1 ? 1 : tiles + 1)}};
}

class TextWriter {
 public:
  TextWriter(const CheckReport& report, bool colour) : report_(report), plan_(report.plan), colour_(colour) {}

  std::string write() {
    write_verdict();
    write_summary();
    if (plan_.binding) write_precision();
    if (report_.memory) write_memory(*report_.memory);
    write_findings("Problems", kRed, plan_.findings.problems);
    write_findings("Notes", kYellow, plan_.findings.notes);
    return std::move(text_);
  }

 private:
  static constexpr std::string_view kBold = "1";
  static constexpr std::string_view kRed = "1;31";
  static constexpr std::string_view kGreen = "1;32";
  static constexpr std::string_view kYellow = "1;33";

  std::string painted(std::string_view style, std::string_view words) const {
    return colour_ ? fmt::format("\x1b[{}m{}\x1b[0m", style, words) : std::string(words);
  }

  void write_verdict() {
    const std::string model = printable(report_.model);
    if (plan_.findings.ok()) {
      text_ += fmt::format("{}: {} will load, with a context of {} tokens\n", painted(kGreen, "OK"), model,
                           report_.memory->limits.context);
    } else {
      text_ += fmt::format("{}: {} will not load, for {}\n", painted(kRed, "NO"), model,
                           counted(std::ssize(plan_.findings.problems.items()), "reason"));
    }
  }

  void write_summary() {
    if (plan_.spec || !plan_.quantization.empty()) text_ += '\n';
    if (plan_.spec) {
      text_ += fmt::format(
          "{}   {}, {}{}\n", painted(kBold, "Family"), plan_.spec->family,
          counted(std::ssize(plan_.spec->decoder.layers), "layer"),
          plan_.binding ? fmt::format(", {} parameters", describe_parameters(plan_.binding->parameters)) : "");
    }
    if (plan_.spec && plan_.spec->decoder.pooler) {
      text_ += fmt::format("{}    {}\n", painted(kBold, "Gives"), describe_pooling(*plan_.spec));
    }
    if (!plan_.quantization.empty()) {
      text_ += fmt::format("{}   {}\n", painted(kBold, "Format"), printable(plan_.quantization));
    }
    if (plan_.binding) {
      text_ += fmt::format("{}  {}, {:.2f} bits per weight\n", painted(kBold, "Weights"),
                           format_bytes(plan_.binding->stored_bytes), bits_per_weight(*plan_.binding));
    }
    if (uses_w8a8(plan_)) {
      text_ += fmt::format("{}   8 bits as declared, for large batches on an NVIDIA GPU. --no-enable-w8a8 keeps 16\n",
                           painted(kBold, "Inputs"));
    }
    if (const Json images = describe_images(report_); !images.is_null()) {
      text_ += fmt::format("{}   up to {} tokens each, from a tower of {} parameters, {}\n", painted(kBold, "Images"),
                           images["max_tokens"].get<int>(), describe_parameters(images["parameters"]),
                           format_bytes(images["weight_bytes"]));
    }
    if (report_.parsers) text_ += fmt::format("{}  {}\n", painted(kBold, "Parsers"), report_.parsers->text());
    for (const auto& adapter : plan_.adapters.listed) {
      text_ += fmt::format("{}  {}: rank {} on {} of the matrices, {}\n", painted(kBold, "Adapter"),
                           printable(adapter->name()), adapter->rank(), adapter->matrices(),
                           format_bytes(std::ssize(adapter->files().weights)));
    }
    if (!plan_.options.speculation || !plan_.findings.ok()) return;
    const LoadPlan* drafter = plan_.drafter.get();
    text_ +=
        fmt::format("{}   {}{}\n", painted(kBold, "Drafts"), plan_.describe_drafting(),
                    drafter == nullptr
                        ? ""
                        : fmt::format("; {} parameters, {}, {}", describe_parameters(drafter->binding->parameters),
                                      format_bytes(drafter->binding->stored_bytes), printable(drafter->quantization)));
  }

  void write_precision() {
    const std::vector<PrecisionLine> lines = precision_map(plan_);
    size_t width = 0;
    for (const PrecisionLine& line : lines) width = std::max(width, line.matrices.size() + 1);
    text_ += fmt::format("\n{}\n", painted(kBold, "Precision"));
    for (const PrecisionLine& line : lines) {
      text_ += fmt::format("  {:{}} {}\n", line.matrices + ":", width, line.precision);
    }
  }

  void write_ranks(std::span<const RankMemory> ranks, std::string_view indent) {
    constexpr size_t kMaxRanksListed = 8;
    const auto write_rank = [&](const std::string& label, const RankMemory& rank) {
      text_ += fmt::format("{}{}{} = weights {}{} + KV cache {} + workspace {}\n", indent, label,
                           format_bytes(rank.total()), format_bytes(rank.weights),
                           rank.expert_cache == 0 ? "" : " + expert cache " + format_bytes(rank.expert_cache),
                           format_bytes(rank.cache), format_bytes(rank.workspace));
    };
    if (ranks.size() > kMaxRanksListed) {
      return write_rank("fullest rank: ", std::ranges::max(ranks, {}, &RankMemory::total));
    }
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      write_rank(ranks.size() == 1 ? "" : fmt::format("rank {}: ", rank), ranks[rank]);
    }
  }

  void write_memory(const MemoryPlan& memory) {
    text_ += fmt::format("\n{} on {}", painted(kBold, "Memory"), report_.device);
    if (report_.replicas > 1) text_ += fmt::format(", for each of {} replicas", report_.replicas);
    const size_t ranks = plan_.options.ranks;
    int64_t state_bytes = 0;
    int64_t host_cache = 0;
    for (size_t index = 0; index < memory.stages.size(); ++index) {
      if (memory.pipelined()) text_ += fmt::format("{}  {}", index == 0 ? "\n" : "", describe_stage(memory, index));
      text_ += fmt::format(", of {}{}\n", format_bytes(memory.stages[index].budget.bytes),
                           ranks > 1 ? " for each rank" : "");
      write_ranks(std::span(memory.ranks).subspan(index * ranks, ranks), memory.pipelined() ? "    " : "  ");
      state_bytes += memory.ranks[index * ranks].cache / memory.pages * memory.layout.state_pages;
    }
    for (const RankMemory& rank : memory.ranks) host_cache += rank.host_cache;
    if (host_cache != 0) text_ += fmt::format("  prefix cache in host memory: {}\n", format_bytes(host_cache));
    if (memory.adapter_slots != 0) {
      text_ += fmt::format("  of the weights, {} is room for {} at once\n", format_bytes(memory.adapter_bytes),
                           counted(memory.adapter_slots, "adapter"));
    }
    if (state_bytes != 0) {
      text_ +=
          fmt::format("  of the cache, each sequence's recurrent state takes {}, and so does each snapshot for reuse\n",
                      format_bytes(state_bytes));
    }
    if (memory.longest_context == 0) return;
    text_ += fmt::format("  longest context that fits: {} tokens{}\n", memory.longest_context,
                         memory.longest_context >= plan_.spec->max_context ? ", all that the model allows" : "");
    if (!plan_.findings.ok()) return;
    text_ +=
        fmt::format("  sequences of {} tokens that fit at once: {}\n", memory.limits.context, memory.max_concurrency());
  }

  void write_findings(std::string_view title, std::string_view style, const FindingList& findings) {
    if (!findings.items().empty()) text_ += fmt::format("\n{}\n", painted(style, title));
    for (const Finding& finding : findings.items()) {
      std::string line = "  -";
      // Only a terminal gets wrapped lines, so that a search of the output finds whole messages.
      for (const std::string& word : split(finding.text(), ' ')) {
        if (colour_ && line.size() > 4 && line.size() + word.size() >= kLineWidth) {
          text_ += std::exchange(line, "   ") + '\n';
        }
        line += ' ' + word;
      }
      text_ += line + '\n';
    }
  }

  const CheckReport& report_;
  const LoadPlan& plan_;
  bool colour_;
  std::string text_;
};

Json to_json(const FindingList& findings) {
  Json list = Json::array();
  for (const Finding& finding : findings.items()) {
    list.push_back({{"message", finding.text()}, {"count", finding.count}});
  }
  return list;
}

Json to_json(const MemoryPlan& memory, const std::string& device, int replicas) {
  Json stages = Json::array();
  for (const StagePlan& stage : memory.stages) {
    stages.push_back({{"first_layer", stage.stage.layers.first},
                      {"layers", stage.stage.layers.count},
                      {"gpu", stage.budget.gpu},
                      {"budget_bytes", stage.budget.bytes}});
  }
  Json ranks = Json::array();
  for (const RankMemory& rank : memory.ranks) {
    ranks.push_back({{"weight_bytes", rank.weights},
                     {"cache_bytes", rank.cache},
                     {"workspace_bytes", rank.workspace},
                     {"total_bytes", rank.total()},
                     {"host_cache_bytes", rank.host_cache},
                     {"host_expert_bytes", rank.host_experts.bytes},
                     {"host_expert_token_bytes", std::llround(rank.host_experts.token_bytes)},
                     {"expert_cache_bytes", rank.expert_cache}});
  }
  return {{"device", device},
          {"budget_bytes", memory.budget.bytes},
          {"adapter_slots", memory.adapter_slots},
          {"adapter_bytes", memory.adapter_bytes},
          {"context", memory.limits.context},
          {"longest_context", memory.longest_context},
          {"max_concurrency", memory.limits.context > memory.longest_context ? 0 : memory.max_concurrency()},
          {"ranks", ranks},
          {"stages", stages},
          {"replicas", replicas}};
}

Json or_null(const std::optional<std::string>& text) { return text ? Json(*text) : Json(); }

}  // namespace

std::string describe_stage(const MemoryPlan& memory, size_t index) {
  const auto& [layers, first, last] = memory.stages[index].stage;
  std::vector<std::string> parts;
  if (first) parts.emplace_back("the embedding");
  if (layers.count == 1) parts.push_back(fmt::format("layer {}", layers.first));
  if (layers.count > 1) parts.push_back(fmt::format("layers {} to {}", layers.first, layers.end() - 1));
  if (last) parts.emplace_back("the head");
  if (parts.empty()) parts.emplace_back("nothing");
  return fmt::format("stage {}{}: {}", index, index == 0 && memory.offloads() ? ", on the CPU" : "",
                     fmt::join(parts, " and "));
}

const char* name_of(ModelTask task) {
  return task == ModelTask::generate ? "generate" : task == ModelTask::embed ? "embed" : "score";
}

std::string ChosenParsers::text() const {
  constexpr const char* kUnknown = "none in the template";
  return fmt::format("tool calls: {}; reasoning: {}{}", tool_calls.value_or(kUnknown), reasoning.value_or(kUnknown),
                     tool_calls && reasoning ? "" : " (--deep reads the vocabulary too)");
}

Json document_of(const CheckReport& report) {
  const LoadPlan& plan = report.plan;
  Json precision = Json::array();
  Json set_aside = Json::array();
  if (plan.binding) {
    for (const PrecisionLine& line : precision_map(plan)) {
      precision.push_back({{"matrices", line.matrices}, {"precision", line.precision}});
    }
    for (const SetAside& entry : plan.binding->set_aside) {
      set_aside.push_back({{"reason", entry.reason}, {"tensors", entry.tensors}, {"bytes", entry.bytes}});
    }
  }
  Json adapters = Json::array();
  for (const auto& adapter : plan.adapters.listed) {
    adapters.push_back({{"name", adapter->name()}, {"rank", adapter->rank()}, {"matrices", adapter->matrices()}});
  }
  return {
      {"ok", plan.findings.ok()},
      {"model", report.model},
      {"family", plan.spec ? Json(plan.spec->family) : Json()},
      {"task", plan.spec ? Json(name_of(plan.spec->task.kind)) : Json()},
      {"layers", plan.spec ? Json(plan.spec->decoder.layers.size()) : Json()},
      {"quantization", plan.quantization},
      {"parameters", plan.binding ? Json(plan.binding->parameters) : Json()},
      {"weight_bytes", plan.binding ? plan.binding->stored_bytes : 0},
      {"bits_per_weight", plan.binding ? Json(bits_per_weight(*plan.binding)) : Json()},
      {"speculation", plan.options.speculation && plan.findings.ok() ? Json(plan.describe_drafting()) : Json()},
      {"adapters", adapters},
      {"images", describe_images(report)},
      {"w8a8", uses_w8a8(plan)},
      {"tool_call_parser", report.parsers ? or_null(report.parsers->tool_calls) : Json()},
      {"reasoning_parser", report.parsers ? or_null(report.parsers->reasoning) : Json()},
      {"precision", precision},
      {"set_aside", set_aside},
      {"memory", report.memory ? to_json(*report.memory, report.device, report.replicas) : Json()},
      {"problems", to_json(plan.findings.problems)},
      {"notes", to_json(plan.findings.notes)},
  };
}

std::string to_text(const CheckReport& report, bool colour) { return TextWriter(report, colour).write(); }

std::string to_json(const CheckReport& report) { return to_json_report(document_of(report)); }

std::string to_text(std::span<const CheckReport> reports, std::optional<bool> fit_together, bool colour) {
  std::string text;
  for (const CheckReport& report : reports) text += to_text(report, colour) + '\n';
  if (!fit_together) return text + "The server will not start until every model can load.\n";
  return text + (*fit_together ? "They all fit in memory together.\n"
                               : "They do not all fit in memory together, so they will be loaded on demand.\n");
}

std::string to_json(std::span<const CheckReport> reports, std::optional<bool> fit_together) {
  Json document = {{"ok", fit_together.has_value()}, {"fit_together", fit_together ? Json(*fit_together) : Json()}};
  for (const CheckReport& report : reports) document["models"].push_back(document_of(report));
  return to_json_report(document);
}

}  // namespace nibble
