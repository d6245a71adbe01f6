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
#include <random>
#include <string>
#include <vector>

#include "backend/cuda/loader.h"
#include "base/error.h"
#include "base/os/topology.h"
#include "quant/sources/random_source.h"

namespace nibble {
namespace {

constexpr int kHidden = 4096;
constexpr int kProjected = 6144;
constexpr int kWidth = 14336;
constexpr int kCopies = 6;
constexpr int kLayers = 4 * kCopies;

const std::map<std::string, Encoding> kFormats = {{"int4", {CodeKind::int4, ScaleKind::f16, false, 128}},
                                                  {"int8", {CodeKind::int8, ScaleKind::f16, false, 128}},
                                                  {"mxfp4", {CodeKind::fp4, ScaleKind::e8m0, false, 32}},
                                                  {"nvfp4", {CodeKind::fp4, ScaleKind::e4m3, false, 16}},
                                                  {"fp8", {CodeKind::fp8, ScaleKind::f32}},
                                                  {"fp8-w8a8", {CodeKind::fp8, ScaleKind::f32}},
                                                  {"fp8-blocks-w8a8", {CodeKind::fp8, ScaleKind::f32, false, 128}},
                                                  {"int8-w8a8", {CodeKind::int8, ScaleKind::f32}},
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

class Layers {
 public:
  Layers(ThreadPool& pool, const std::string& format, int max_tokens, bool fused, Part part)
      : backend_(open_cuda_backend({.pool = &pool})) {
    program_.buffers = {{kHidden, true}, {kHidden, true}, {kWidth}, {kWidth}, {kWidth}};
    program_.vectors = {{std::vector<float>(kHidden, 1)}};
    std::vector<Layer> copies;
    for (int copy = 0; copy < kCopies; ++copy) {
      copies.push_back({load(format, kProjected, kHidden), load(format, kHidden, kHidden),
                        load(format, kWidth, kHidden), load(format, kWidth, kHidden), load(format, kHidden, kWidth)});
    }
    for (int layer = 0; layer < kLayers; ++layer) add(copies[layer % kCopies], fused, part);
    executable_ = backend_->compile(program_, matrices_, {max_tokens, max_tokens, max_tokens});
    fill_inputs(max_tokens);
  }

  double time(int tokens) {
    Step step;
    for (int row = 0; row < tokens; ++row) {
      step.add_sequence(std::array{0}, 0);
      step.output_rows.push_back(row);
    }
    const auto wait = [&] {
      executable_->sample({});
      executable_->output();
    };
    return layer_microseconds(tokens, [&] { executable_->forward(step); }, wait);
  }

 private:
  static constexpr BufferRef kResidual = 0;
  static constexpr BufferRef kSums = 1;
  static constexpr BufferRef kNarrow = 2;
  static constexpr BufferRef kWide = 3;
  static constexpr BufferRef kOutput = 4;

  struct Layer {
    MatrixRef qkv;
    MatrixRef o;
    MatrixRef gate;
    MatrixRef up;
    MatrixRef down;
  };

  MatrixRef load(const std::string& format, int rows, int cols) {
    Encoding encoding = kFormats.at(format);
    encoding.rows = rows;
    encoding.inputs = encoding.cols = cols;
    const RandomSource source(encoding, matrices_.size() + 1);
    matrices_.push_back(
        backend_->load_matrices({{{.source = &source, .may_quantize_input = format.ends_with("w8a8")}}})[0]);
    program_.matrices.push_back({encoding});
    return static_cast<MatrixRef>(matrices_.size()) - 1;
  }

  // Zeros would draw less power than real values, and run faster.
  void fill_inputs(int tokens) {
    std::mt19937 random(1);
    std::normal_distribution<float> normal;
    std::vector<float> values(size_t{kWidth} * tokens);
    std::ranges::generate(values, [&] { return normal(random); });
    executable_->write(kWide, kWidth, values);
    for (const BufferRef buffer : {kResidual, kNarrow}) {
      executable_->write(buffer, kHidden, std::span(values).first(size_t{kHidden} * tokens));
    }
  }

  void add(const Layer& layer, bool fused, Part part) {
    const auto add_if = [&](Part one, const Op& op) {
      if (part == Part::all || part == one) program_.ops.push_back(op);
    };
    const BufferRef input = fused ? kResidual : kNarrow;
    const std::optional<Norm> norm = fused ? std::optional(Norm{0, 1e-5F}) : std::nullopt;
    const BufferRef sums = fused ? kSums : kOutput;
    add_if(Part::qkv, ProjectOp{input, norm, {layer.qkv}, kOutput});
    add_if(Part::o, ProjectOp{kNarrow, std::nullopt, {layer.o}, sums, fused});
    add_if(Part::gate_up, GatedOp{input, norm, layer.gate, layer.up, Activation::silu, kOutput});
    add_if(Part::down, ProjectOp{kWide, std::nullopt, {layer.down}, sums, fused});
  }

  std::unique_ptr<Backend> backend_;
  Program program_;
  std::vector<const Matrix*> matrices_;
  std::unique_ptr<Executable> executable_;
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
    fmt::print("{:16} {:6} {:8.1f}\n", "cuBLAS bf16", tokens, time);
  }
}

void time_format(ThreadPool& pool, const std::string& format, const std::vector<int>& token_counts, bool each) {
  std::vector<std::pair<bool, Part>> columns = {{false, Part::all}, {true, Part::all}};
  if (each) {
    columns.insert(columns.end(), {{false, Part::qkv}, {false, Part::o}, {false, Part::gate_up}, {false, Part::down}});
  }
  std::vector<std::string> lines(token_counts.size());
  for (const auto& [fused, part] : columns) {
    Layers layers(pool, format, std::ranges::max(token_counts), fused, part);
    for (size_t index = 0; index < lines.size(); ++index) {
      lines[index] += fmt::format(" {:8.1f}", layers.time(token_counts[index]));
    }
  }
  for (size_t index = 0; index < lines.size(); ++index) {
    fmt::print("{:16} {:6}{}\n", format, token_counts[index], lines[index]);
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
  fmt::print("{:16} {:>6} {:>8} {:>8}{}\n", "", "tokens", "bare", "fused",
             each ? "      qkv        o  gate_up     down" : "");
  for (const std::string& format : formats) time_format(pool, format, token_counts, each);
  if (!no_cublas) time_cublas(token_counts);
  return 0;
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
