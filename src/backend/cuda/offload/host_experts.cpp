#include "backend/cuda/offload/host_experts.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace nibble::cuda {
namespace {

constexpr const char* kStreaming = "streaming experts";
// With more rows for each expert, the CPU is slower than the link.
constexpr int kMaxMailedExpertRows = 4;

}  // namespace

HostExperts::HostExperts(Gpu& gpu, std::vector<ExpertLayer> layers, const ExpertCacheOptions& options, int max_tokens,
                         int threads, Precision precision)
    : gpu_(gpu), layers_(std::move(layers)) {
  int64_t rows = 0;
  int64_t values = 0;
  int64_t moves = 0;
  for (const ExpertLayer& layer : layers_) {
    moves = std::max(moves, 3 * std::ssize(layer.experts()));
    rows = std::max(rows, round_up(int64_t{max_tokens} * layer.op().choices(), kWarpLanes));
    values = std::max(values, round_up(int64_t{max_tokens} * layer.op().width, kWarpLanes));
  }
  mail_ = allocate_pinned(int64_t{sizeof(MailFlags)} + 2 * (rows + values) * 4);
  auto* flags = new (mail_.get()) MailFlags();
  auto* choices = reinterpret_cast<int32_t*>(flags + 1);
  auto* weights = reinterpret_cast<float*>(choices + rows);
  question_.mailbox = {flags,
                       choices,
                       weights,
                       weights + rows,
                       weights + rows + values,
                       reinterpret_cast<MailState*>(gpu.allocate_zeros(sizeof(MailState))),
                       reinterpret_cast<MatrixMove*>(gpu.allocate(moves * int64_t{sizeof(MatrixMove)}))};
  const double link_bandwidth = fill_cache(options.bytes);
  server_.emplace(layers_, question_.mailbox,
                  ExpertServer::Options{threads, precision, link_bandwidth, options.synthetic_repeats});
}

// A step that is still running needs its answers.
HostExperts::~HostExperts() { cudaStreamSynchronize(gpu_.stream()); }

// Every layer gets the same share of its experts. Gives the link's bytes a second.
double HostExperts::fill_cache(int64_t bytes) {
  std::byte* cache = gpu_.allocate(bytes);
  const int64_t buffer_bytes = std::ranges::max_element(layers_, {}, &ExpertLayer::all_bytes)->all_bytes();
  int64_t all_bytes = 0;
  for (const ExpertLayer& layer : layers_) all_bytes += layer.all_bytes();
  while (buffers_.size() < 2 && (std::ssize(buffers_) + 1) * buffer_bytes <= bytes) {
    buffers_.push_back({cache + std::ssize(buffers_) * buffer_bytes});
  }
  buffers_end_ = cache + std::ssize(buffers_) * buffer_bytes;

  gpu_.wait();
  const auto start = std::chrono::steady_clock::now();
  int64_t left = bytes;
  for (ExpertLayer& layer : layers_) {
    const int64_t experts = std::ssize(layer.experts());
    const auto slots = static_cast<int>(std::min(experts, experts * left / all_bytes));
    layer.give_cache(cache + bytes - left, slots);
    left -= slots * layer.slot_bytes();
    all_bytes -= layer.all_bytes();
    for (int slot = 0; slot < slots; ++slot) {
      layer.slots().put(layer.experts()[slot], slot);
      layer.add_move_to_slot(layer.experts()[slot]);
    }
    layer.copy_moves(gpu_.stream());
  }
  gpu_.wait();
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  for (const ExpertLayer& layer : layers_) follow_moves(gpu_.launcher(), layer.moves());
  gpu_.wait();
  return static_cast<double>(bytes - left + 1) / time.count();
}

bool HostExperts::begin_step(int tokens) {
  const RouterMath& router = layers_.front().op().router;
  streams_ = !buffers_.empty() && int64_t{tokens} * router.top_k > int64_t{kMaxMailedExpertRows} * router.experts;
  if (!streams_) {
    server_->expect_step();
    return false;
  }
  gpu_.wait();
  server_->await_answers();
  for (ExpertLayer& layer : layers_) {
    if (layer.cache() < buffers_end_) layer.slots().clear();
  }
  for (size_t index = 0; index < buffers_.size(); ++index) stream_layer(index);
  return true;
}

void HostExperts::stream_layer(size_t index) {
  if (index >= layers_.size()) return;
  ExpertLayer& layer = layers_[index];
  const StreamBuffer& buffer = buffers_[index % buffers_.size()];
  layer.begin_moves();
  for (std::byte* to = buffer.data; const int expert : layer.experts()) {
    if (layer.slots().slot_of(expert) == kAbsent) layer.add_move(expert, std::exchange(to, to + layer.slot_bytes()));
  }
  layer.copy_moves(copy_stream_.get());
  check(cudaEventRecord(buffer.filled.get(), copy_stream_.get()), kStreaming);
}

void HostExperts::choose(const MoeOp& op, const ExpertChoice& choice, const ProductInput& input,
                         const ProductOutput& output) {
  const auto layer = std::ranges::find(layers_, &op, [](const ExpertLayer& one) { return &one.op(); });
  question_ = {question_.mailbox, choice, input, output, op.width, static_cast<int>(layer - layers_.begin()),
               layer->move_list()};
  if (!streams_) return ask_host(gpu_.launcher(), question_);
  choose_experts(gpu_.launcher(), choice);
  check(cudaStreamWaitEvent(gpu_.stream(), buffers_[question_.layer % buffers_.size()].filled.get()), kStreaming);
  follow_moves(gpu_.launcher(), layer->moves());
}

void HostExperts::finish() {
  if (!streams_) return add_host_sums(gpu_.launcher(), question_);
  cudaEvent_t used = buffers_[question_.layer % buffers_.size()].used.get();
  check(cudaEventRecord(used, gpu_.stream()), kStreaming);
  check(cudaStreamWaitEvent(copy_stream_.get(), used), kStreaming);
  stream_layer(question_.layer + buffers_.size());
}

}  // namespace nibble::cuda
