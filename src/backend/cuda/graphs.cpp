#include "backend/cuda/graphs.h"

namespace nibble::cuda {
namespace {

constexpr const char* kRecording = "recording a graph";

Owned<cudaGraph_t, cudaGraphDestroy> record(cudaStream_t stream, FunctionRef<void()> launches) {
  // Other ranks' threads must stay free to allocate and to wait.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), kRecording);
  cudaGraph_t graph = nullptr;
  try {
    launches();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), kRecording);
  return Owned<cudaGraph_t, cudaGraphDestroy>(graph);
}

}  // namespace

void Graphs::run(cudaStream_t stream, const Shape& shape, FunctionRef<void()> launches, FunctionRef<void()> recorded) {
  const auto [entry, first_time] = graphs_.try_emplace(shape);
  // The first step of a shape runs directly. It loads kernels and may allocate, which a recording could not.
  if (first_time) return launches();
  if (!entry->second) {
    cudaGraphExec_t graph = nullptr;
    check(cudaGraphInstantiate(&graph, record(stream, launches).get(), 0), kRecording);
    entry->second.reset(graph);
    recorded();
  }
  check(cudaGraphLaunch(entry->second.get(), stream), "replaying a graph");
}

}  // namespace nibble::cuda
