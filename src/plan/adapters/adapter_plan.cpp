#include "plan/adapters/adapter_plan.h"

#include <algorithm>

#include "plan/adapters/adapter.h"
#include "plan/load_plan.h"
#include "plan/tensor_names.h"

namespace nibble {
namespace {

constexpr int kUsualRank = 16;
constexpr int kMaxUsualSlots = 8;

bool is_allowed(const MatrixSpec& matrix, const std::vector<std::string>& modules) {
  return modules.empty() || std::ranges::any_of(matrix.places, [&](const Place& place) {
           return std::ranges::any_of(
               modules, [&](const std::string& end) { return ('.' + place.module).ends_with('.' + end); });
         });
}

void check_room(const Adapter& adapter, const LoadPlan& plan, int max_rank, Findings& findings) {
  if (adapter.rank() > max_rank) {
    findings.problems.add(fmt::format("its rank is {0}, and there is room for {1}. Serve with --max-lora-rank {0}",
                                      adapter.rank(), max_rank));
  }
  for (MatrixId id = 0; const MatrixSpec& matrix : plan.spec->matrices) {
    if (adapter.rank(id++) != 0 && !is_allowed(matrix, plan.options.adapters.modules)) {
      findings.problems.add(fmt::format("it adapts {}, which --lora-target-modules leaves out", matrix.role));
    }
  }
}

// Null if it has problems.
std::shared_ptr<const Adapter> try_to_open(const LoadPlan& plan, const AdapterSource& source, int max_rank,
                                           Findings& findings) {
  const AdapterOptions& options = plan.options.adapters;
  std::shared_ptr<Adapter> adapter;
  Findings own;
  own.attempt([&] {
    const ModelHeaders found = options.find(source.path);
    adapter =
        std::make_shared<Adapter>(source.name, AdapterFiles::map(found.folder), *plan.spec, decoder_prefix(plan), own);
    check_room(*adapter, plan, max_rank, own);
    if (own.ok() && options.reads_values) adapter->read_values(own);
  });
  for (const Finding& problem : own.problems.items()) {
    findings.problems.add(fmt::format("the adapter '{}': {}", printable(source.name), problem.text()));
  }
  return own.ok() ? adapter : nullptr;
}

}  // namespace

void plan_adapters(LoadPlan& plan) {
  const AdapterOptions& options = plan.options.adapters;
  if (options.listed.empty() && !options.expects_more) return;
  AdapterPlan& room = plan.adapters;
  room.slots =
      options.slots != 0 ? options.slots : std::clamp(static_cast<int>(options.listed.size()), 1, kMaxUsualSlots);
  if (!options.expects_more) room.slots = std::min(room.slots, static_cast<int>(options.listed.size()));
  int highest = options.max_rank != 0 ? options.max_rank : kUsualRank;
  for (const AdapterSource& source : options.listed) {
    auto adapter = try_to_open(plan, source, options.max_rank != 0 ? options.max_rank : kMaxLoraRank, plan.findings);
    if (adapter) highest = std::max(highest, room.listed.emplace_back(std::move(adapter))->rank());
  }
  const std::vector<bool> adaptable = adaptable_matrices(*plan.spec);
  for (MatrixId id = 0; id < std::ssize(adaptable); ++id) {
    const bool open = options.expects_more && adaptable[id] && is_allowed(plan.spec->matrices[id], options.modules);
    int& rank = room.ranks.emplace_back(open ? highest : 0);
    for (const auto& adapter : room.listed) rank = std::max(rank, adapter->rank(id));
    plan.fingerprint = mix_bits(plan.fingerprint + int64_t{rank} * kMaxAdapterSlots + room.slots);
  }
  if (!options.modules.empty() && options.expects_more && std::ranges::max(room.ranks) == 0) {
    plan.findings.problems.add("--lora-target-modules names no module of this model that can take an adapter");
  }
}

std::shared_ptr<const Adapter> open_adapter(const LoadPlan& plan, const AdapterSource& source) {
  Findings findings;
  auto adapter = try_to_open(plan, source, std::ranges::max(plan.adapters.ranks), findings);
  findings.throw_problems();
  return adapter;
}

std::string decoder_prefix(const LoadPlan& plan) {
  return plan.store ? find_decoder_prefix(*plan.store, *plan.spec) : "";
}

AdapterLayout lay_out_adapters(const AdapterPlan& plan, const Program& program, CodeKind codes) {
  if (plan.slots == 0) return {};
  std::vector<LoraFactors> factors;
  factors.reserve(program.matrices.size());
  for (const ProgramMatrix& matrix : program.matrices) {
    factors.push_back({matrix.of_drafter ? 0 : plan.ranks[matrix.source], static_cast<int>(matrix.cols.count),
                       static_cast<int>(matrix.rows.count)});
  }
  return {program, std::move(factors), plan.slots, codes};
}

}  // namespace nibble
