#include "backend/cuda/offload/expert_server.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace nibble::cuda {
namespace {

// How much the latest measure of the CPU's speed counts.
constexpr double kLearningRate = 0.05;
// From the answer to the first byte of an upload, and from its last to the end of the GPU's products.
constexpr double kUploadLatency = 22e-6;
// Of the copy engine's speed, what a kernel that reads host memory gets.
constexpr double kKernelLinkShare = 0.8;
constexpr int kLineFloats = 16;

void raise(uint64_t& flag, uint64_t question, size_t value) {
  std::atomic_ref(flag).store(question >> 32 << 32 | value, std::memory_order_release);
}

}  // namespace

ExpertServer::ExpertServer(std::span<ExpertLayer> layers, const Mailbox& mailbox, const Options& options)
    : layers_(layers),
      mailbox_(mailbox),
      // The thread that drives the GPU spins too, and a worker that lost its core to it would hold up the layer.
      mixture_(std::max(options.threads - 1, 1), options.precision),
      options_(options),
      host_bandwidth_(options.link_bandwidth),
      invented_(layers.size()),
      thread_([this] { serve(); }) {}

ExpertServer::~ExpertServer() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void ExpertServer::expect_step() {
  const std::scoped_lock lock(mutex_);
  ++due_steps_;
  changed_.notify_all();
}

void ExpertServer::await_answers() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return due_steps_ == 0; });
}

void ExpertServer::serve() {
  constexpr int kPollsBetweenYields = 4096;
  const std::atomic_ref asked(mailbox_.flags->asked);
  std::unique_lock lock(mutex_);
  for (uint64_t question = 0;; --due_steps_, changed_.notify_all()) {
    changed_.wait(lock, [&] { return due_steps_ != 0 || stopping_; });
    lock.unlock();
    for (size_t layer = 0; layer < layers_.size(); ++layer) {
      layers_[layer].slots().prepare();
      for (unsigned polls = 1; asked.load(std::memory_order_acquire) == question; ++polls) {
        if (stopping_) return;
        if (polls % kPollsBetweenYields == 0) std::this_thread::yield();
      }
      answer(question = asked.load(std::memory_order_acquire));
    }
    lock.lock();
  }
}

void ExpertServer::answer(uint64_t question) {
  const size_t index = static_cast<uint32_t>(question) >> kMailTokenBits;
  const auto tokens = static_cast<int>(question % (1 << kMailTokenBits));
  ExpertLayer& layer = layers_[index];
  const MoeOp& op = layer.op();
  const int per_token = op.choices();
  const std::span choices(mailbox_.expert_of_row, static_cast<size_t>(tokens) * per_token);
  // The GPU has just written these, so no cache has them.
  for (int col = 0; col < op.width; col += kLineFloats) __builtin_prefetch(mailbox_.inputs + col, 0, 2);
  if (options_.synthetic_repeats >= 0) invent_choices(index, choices, per_token);
  rows_.assign(op.experts.size(), 0);
  for (const int32_t expert : choices) {
    if (expert >= 0) ++rows_[expert];
  }

  const auto bytes = static_cast<double>(layer.slot_bytes());
  layer.begin_moves();
  const MissCosts costs{bytes / (kKernelLinkShare * options_.link_bandwidth), bytes / host_bandwidth_, kUploadLatency};
  for (const int expert : layer.slots().admit(rows_, costs)) layer.add_move_to_slot(expert);
  double work = 0;
  host_rows_.clear();
  for (int row = 0; int32_t& expert : choices) {
    if (expert >= 0 && layer.slots().slot_of(expert) == kAbsent) {
      host_rows_.push_back({&layer.host_expert(expert), row / per_token, mailbox_.weight_of_row[row]});
      work += host_work(std::exchange(rows_[std::exchange(expert, kAbsent)], 0)) * bytes;
    }
    ++row;
  }
  raise(mailbox_.flags->answered, question, layer.moves().size());
  if (!host_rows_.empty()) compute(layer, tokens, work);
  raise(mailbox_.flags->summed, question, host_rows_.empty() ? 0 : 1);
}

void ExpertServer::compute(const ExpertLayer& layer, int tokens, double work) {
  const auto start = std::chrono::steady_clock::now();
  const MoeOp& op = layer.op();
  std::ranges::stable_sort(host_rows_, {}, &HostRow::expert);
  mixture_.run(
      {host_rows_, mailbox_.inputs, mailbox_.sums, tokens, op.width, gating_of(op.activation), op.router.weighs_input});
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  host_bandwidth_ += kLearningRate * (work / time.count() - host_bandwidth_);
}

// Each choice is that of the step before, or else any of this rank's experts that the token has not chosen.
void ExpertServer::invent_choices(size_t layer, std::span<int32_t> choices, int per_token) {
  const RouterMath& router = layers_[layer].op().router;
  std::span<const int> experts = layers_[layer].experts();
  if (experts.back() == router.experts) experts = experts.first(experts.size() - 1);  // the one that is always chosen
  std::vector<int32_t>& last = invented_[layer];
  last.resize(choices.size(), kAbsent);
  std::bernoulli_distribution repeats(options_.synthetic_repeats);
  for (size_t first = 0; first < choices.size(); first += per_token) {
    const std::span own = std::span(last).subspan(first, router.top_k);
    for (size_t k = 0; k < own.size(); ++k) {
      if (choices[first + k] < 0 || !repeats(random_)) own[k] = kAbsent;
    }
    for (size_t k = 0; k < own.size(); ++k) {
      if (choices[first + k] < 0) continue;
      while (own[k] == kAbsent || std::ranges::count(own, own[k]) > 1) own[k] = experts[random_() % experts.size()];
      choices[first + k] = own[k];
    }
  }
}

}  // namespace nibble::cuda
