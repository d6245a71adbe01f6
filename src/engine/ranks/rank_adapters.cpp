#include "engine/ranks/rank_adapters.h"

#include "plan/adapters/adapter.h"
#include "plan/adapters/packing.h"

namespace nibble {
namespace {

constexpr size_t kMaxPieceBytes = size_t{64} << 20;  // MPI counts in 32 bits

struct Heading {
  int slot = 0;
  size_t weight_bytes = 0;
};

}  // namespace

RankAdapters::RankAdapters(const LoadPlan& plan, const Program& program, const DeviceCosts& costs, ThreadPool& pool)
    : plan_(plan),
      matrices_(program.matrices),
      layout_(lay_out_adapters(plan.adapters, program, costs.decoded_codes())),
      pool_(pool) {}

void RankAdapters::load(int slot, const Adapter& adapter, Executable& executable) const {
  executable.load_adapter(slot, pack_adapter(adapter, matrices_, layout_, pool_));
}

void RankAdapters::send(int slot, const Adapter& adapter, Communicator& comm) {
  const AdapterFiles& files = adapter.files();
  const Heading heading{slot, files.weights.size()};
  comm.all_gather(std::as_bytes(std::span(&heading, 1)));
  comm.all_gather(std::as_bytes(std::span(files.config)));
  for (size_t sent = 0; sent < heading.weight_bytes; sent += kMaxPieceBytes) {
    comm.all_gather(files.weights.subspan(sent, std::min(kMaxPieceBytes, heading.weight_bytes - sent)));
  }
}

void RankAdapters::receive(Communicator& comm, Executable& executable) const {
  const auto next = [&] { return std::move(comm.all_gather({}).front()); };
  const auto heading = load_unaligned<Heading>(next().data());
  const Bytes config = next();
  Bytes weights;
  weights.reserve(heading.weight_bytes);
  while (weights.size() < heading.weight_bytes) {
    const Bytes piece = next();
    weights.insert(weights.end(), piece.begin(), piece.end());
  }
  Findings findings;
  const Adapter adapter(
      "", AdapterFiles::of({reinterpret_cast<const char*>(config.data()), config.size()}, std::move(weights)),
      *plan_.spec, decoder_prefix(plan_), findings);
  findings.throw_problems();
  load(heading.slot, adapter, executable);
}

}  // namespace nibble
