// Times the four products of a Llama 8B layer on the GPU, and cuBLAS's bf16 products of the same shapes.
//
//   gpu_products [--formats int4,mxfp4] [--tokens 1,16] [--each] [--no-cublas]
//
// Each figure is microseconds for one layer: the median of some replays of a CUDA graph, which cycles through far more
// copies of the weights than the cache holds. "bare" takes bf16 rows and gives bf16 rows, as cuBLAS does. "fused" is
// what a model runs: it also normalizes two inputs and adds two outputs to a float32 residual.

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <chrono>
#include <map>
#include <string>
#include <vector>

#include "backend/cuda/loader.h"
#include "base/error.h"
#include "base/os/topology.h"
#include "quant/random_source.h"

namespace nibble {
namespace {

constexpr int kHidden = 4096;
constexpr int kProjected = 6144;
constexpr int kWidth = 14336;
constexpr int kCopies = 6;
constexpr int kLayers = 4 * kCopies;
constexpr int kVocab = 256;

const std::map<std::string, Encoding> kFormats = {{"int4", {CodeKind::int4, ScaleKind::f16, false, 128}},
                                                  {"int8", {CodeKind::int8, ScaleKind::f16, false, 128}},
                                                  {"mxfp4", {CodeKind::fp4, ScaleKind::e8m0, false, 32}},
                                                  {"nvfp4", {CodeKind::fp4, ScaleKind::e4m3, false, 16}},
                                                  {"fp8", {CodeKind::fp8, ScaleKind::f32}},
                                                  {"bf16", {CodeKind::bf16}}};

// `run` starts kLayers layers, and `wait` waits for all that have been started.
double layer_microseconds(int tokens, FunctionRef<void()> run, FunctionRef<void()> wait) {
  const int runs = tokens <= 256 ? 8 : 1;
  std::vector<double> times;
  for (int repeat = 0; repeat < 9; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    for (int index = 0; index < runs; ++index) run();
    wait();
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    if (repeat >= 2) times.push_back(time.count() / runs / kLayers);
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

enum class Part : uint8_t { all, qkv, o, gate_up, down };

// A backend records one sequence of ops, so each measurement has its own.
class Layers {
 public:
  Layers(ThreadPool& pool, const Encoding& format, int most_tokens) : backend_(open_cuda_backend({.pool = &pool})) {
    backend_->reserve({.limits = {.tokens = most_tokens, .sequences = most_tokens, .output_rows = most_tokens},
                       .vocab = kVocab,
                       .hidden = kHidden,
                       .product_cols = kWidth,
                       .product_rows = 2 * kWidth});
    for (int copy = 0; copy < kCopies; ++copy) {
      copies_.push_back({load(format, kProjected, kHidden), load(format, kHidden, kHidden),
                         load(format, kWidth, kHidden), load(format, kWidth, kHidden), load(format, kHidden, kWidth)});
    }
    norm_ = {backend_->load_vector(std::vector<float>(kHidden, 1)), 1e-5F};
    for (Buffer** buffer : {&residual_, &sums_}) *buffer = backend_->make_buffer({kHidden, true});
    for (Buffer** buffer : {&narrow_, &wide_, &output_}) *buffer = backend_->make_buffer({kWidth});
    fill_inputs(most_tokens);
  }

  double time(int tokens, bool fused, Part part) {
    Step step{.tokens = std::vector<int32_t>(tokens)};
    for (int row = 0; row < tokens; ++row) {
      step.sequences.push_back({.first_row = row, .rows = 1});
      step.output_rows.push_back(row);
    }
    const auto ops = [&] {
      for (int layer = 0; layer < kLayers; ++layer) issue(copies_[layer % kCopies], fused, part);
    };
    return layer_microseconds(tokens, [&] { backend_->run(step, ops); }, [&] { backend_->best_tokens(); });
  }

 private:
  struct Layer {
    const Matrix* qkv;
    const Matrix* o;
    const Matrix* gate;
    const Matrix* up;
    const Matrix* down;
  };

  const Matrix* load(Encoding encoding, int rows, int cols) {
    encoding.rows = rows;
    encoding.inputs = encoding.cols = cols;
    const RandomSource source(encoding, ++seed_);
    return backend_->load_matrices({{{&source}}})[0];
  }

  // Zeros would draw less power than real values, and run faster.
  void fill_inputs(int tokens) {
    Step step{.tokens = std::vector<int32_t>(tokens), .sequences = {{.rows = tokens}}};
    for (int row = 0; row < tokens; ++row) step.tokens[row] = row % kVocab;
    const Matrix* table = load({}, kVocab, kHidden);
    backend_->run(step, [&] {
      backend_->embed({.table = table, .output = residual_});
      backend_->project({residual_, norm_, {&copies_[0].o, 1}, narrow_});
      backend_->project({residual_, norm_, {&copies_[0].up, 1}, wide_});
    });
  }

  void issue(const Layer& layer, bool fused, Part part) {
    const auto wanted = [&](Part one) { return part == Part::all || part == one; };
    const Buffer* input = fused ? residual_ : narrow_;
    const std::optional<Norm> norm = fused ? std::optional(norm_) : std::nullopt;
    Buffer* sums = fused ? sums_ : output_;
    if (wanted(Part::qkv)) backend_->project({input, norm, {&layer.qkv, 1}, output_});
    if (wanted(Part::o)) backend_->project({narrow_, std::nullopt, {&layer.o, 1}, sums, fused});
    if (wanted(Part::gate_up)) backend_->gated({input, norm, layer.gate, layer.up, Activation::silu, output_});
    if (wanted(Part::down)) backend_->project({wide_, std::nullopt, {&layer.down, 1}, sums, fused});
  }

  std::unique_ptr<Backend> backend_;
  uint64_t seed_ = 0;
  std::vector<Layer> copies_;
  Norm norm_;
  Buffer* residual_ = nullptr;
  Buffer* sums_ = nullptr;
  Buffer* narrow_ = nullptr;
  Buffer* wide_ = nullptr;
  Buffer* output_ = nullptr;
};

void require(int status, const char* call) {
  if (status != 0) fail("{} failed with status {}", call, status);
}

// Random bf16 values, which are never freed.
uint16_t* random_on_gpu(int64_t count) {
  constexpr int64_t kPiece = int64_t{kHidden} * kHidden;
  std::vector<std::byte> piece(2 * kPiece);
  RandomSource({.rows = kHidden, .inputs = kHidden, .cols = kHidden}, 1).read(0, kHidden, {piece.data()});
  void* memory = nullptr;
  require(cudaMalloc(&memory, 2 * count), "cudaMalloc");
  auto* values = static_cast<uint16_t*>(memory);
  for (int64_t at = 0; at < count; at += kPiece) {
    require(cudaMemcpy(values + at, piece.data(), 2 * std::min(kPiece, count - at), cudaMemcpyDefault), "cudaMemcpy");
  }
  return values;
}

void time_cublas(const std::vector<int>& token_counts) {
  constexpr std::array<std::array<int, 2>, 4> kShapes = {
      {{kProjected, kHidden}, {kHidden, kHidden}, {2 * kWidth, kHidden}, {kHidden, kWidth}}};
  constexpr int64_t kLayerWeights = int64_t{kProjected + kHidden + 3 * kWidth} * kHidden;
  constexpr int64_t kWorkspace = int64_t{32} << 20;
  const int64_t most_tokens = std::ranges::max(token_counts);
  const uint16_t* weights = random_on_gpu(kCopies * kLayerWeights);
  const uint16_t* input = random_on_gpu(most_tokens * kWidth);
  uint16_t* output = random_on_gpu(most_tokens * 2 * kWidth);
  cudaStream_t stream = nullptr;
  cublasHandle_t cublas = nullptr;
  require(cudaStreamCreate(&stream), "cudaStreamCreate");
  require(cublasCreate(&cublas), "cublasCreate");
  require(cublasSetStream(cublas, stream), "cublasSetStream");
  require(cublasSetWorkspace(cublas, random_on_gpu(kWorkspace / 2), kWorkspace), "cublasSetWorkspace");
  const float one = 1;
  const float zero = 0;
  for (const int tokens : token_counts) {
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
    for (int layer = 0; layer < kLayers; ++layer) {
      const uint16_t* matrix = weights + layer % kCopies * kLayerWeights;
      for (const auto& [rows, cols] : kShapes) {
        require(
            cublasGemmEx(cublas, CUBLAS_OP_T, CUBLAS_OP_N, rows, tokens, cols, &one, matrix, CUDA_R_16BF, cols, input,
                         CUDA_R_16BF, cols, &zero, output, CUDA_R_16BF, rows, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
            "cublasGemmEx");
        matrix += int64_t{rows} * cols;
      }
    }
    require(cudaStreamEndCapture(stream, &graph), "cudaStreamEndCapture");
    require(cudaGraphInstantiate(&replay, graph, 0), "cudaGraphInstantiate");
    const double time = layer_microseconds(
        tokens, [&] { require(cudaGraphLaunch(replay, stream), "cudaGraphLaunch"); },
        [&] { require(cudaStreamSynchronize(stream), "cudaStreamSynchronize"); });
    fmt::print("{:12} {:6} {:8.1f}\n", "cuBLAS bf16", tokens, time);
  }
}

void time_format(ThreadPool& pool, const std::string& format, const std::vector<int>& token_counts, bool each) {
  std::vector<std::pair<bool, Part>> columns = {{false, Part::all}, {true, Part::all}};
  if (each) {
    columns.insert(columns.end(), {{false, Part::qkv}, {false, Part::o}, {false, Part::gate_up}, {false, Part::down}});
  }
  std::vector<std::string> lines(token_counts.size());
  for (const auto& [fused, part] : columns) {
    Layers layers(pool, kFormats.at(format), std::ranges::max(token_counts));
    for (size_t index = 0; index < lines.size(); ++index) {
      lines[index] += fmt::format(" {:8.1f}", layers.time(token_counts[index], fused, part));
    }
  }
  for (size_t index = 0; index < lines.size(); ++index) {
    fmt::print("{:12} {:6}{}\n", format, token_counts[index], lines[index]);
  }
}

}  // namespace
}  // namespace nibble

int main(int argc, char** argv) try {
  using namespace nibble;
  std::vector<std::string> formats = {"int4"};
  std::vector<int> token_counts = {1, 16, 64, 256, 2048};
  bool each = false;
  bool no_cublas = false;
  CLI::App app("Times the four products of a Llama 8B layer on the GPU, in microseconds");
  app.add_option("--formats", formats)->delimiter(',')->check(CLI::IsMember(kFormats));
  app.add_option("--tokens", token_counts)->delimiter(',')->check(CLI::PositiveNumber);
  app.add_flag("--each", each, "Also time each product alone, whose copies may then fit in the cache");
  app.add_flag("--no-cublas", no_cublas);
  CLI11_PARSE(app, argc, argv);

  ThreadPool pool(usable_cores());
  {
    const std::unique_ptr<Backend> backend = open_cuda_backend({.pool = &pool});
    fmt::print("{}, which reads {:.0f} GB/s\n", backend->name(), backend->measure_read_bandwidth() / 1e9);
  }
  fmt::print("{:12} {:>6} {:>8} {:>8}{}\n", "", "tokens", "bare", "fused",
             each ? "      qkv        o  gate_up     down" : "");
  for (const std::string& format : formats) time_format(pool, format, token_counts, each);
  if (!no_cublas) time_cublas(token_counts);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
