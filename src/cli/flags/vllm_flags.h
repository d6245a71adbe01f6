#pragma once

#include <array>
#include <string_view>

#include "cli/flags/flags.h"

// vLLM's flags that nibble does not implement.
namespace nibble {

struct IgnoredFlag {
  std::string_view name;
  Arity arity;
  std::string_view reason;
};

inline constexpr std::string_view kOwnKernels = "nibble chooses its own kernels";
inline constexpr std::string_view kOwnScheduler = "nibble always prefills in chunks and plans ahead";
inline constexpr std::string_view kOwnRanks = "nibble's ranks are threads, or processes of mpirun";
inline constexpr std::string_view kOwnLoader = "nibble always reads safetensors, config.json and tokenizer.json";
inline constexpr std::string_view kTextOnly = "nibble serves text only";
inline constexpr std::string_view kOwnServer = "nibble's server has no such setting";

// None of them can change a result.
inline constexpr auto kIgnoredFlags = std::to_array<IgnoredFlag>({
    {"--trust-remote-code", Arity::none, "nibble never runs a checkpoint's code"},
    {"--code-revision", Arity::one, "nibble never runs a checkpoint's code"},
    {"--enable-reasoning", Arity::none, "reasoning is always parsed"},
    {"--enable-request-id-headers", Arity::none, kOwnServer},
    {"--stream-interval", Arity::one, kOwnServer},
    {"--max-num-partial-prefills", Arity::one, kOwnScheduler},
    {"--block-size", Arity::one, "a page always holds 16 tokens"},
    {"--swap-space", Arity::one, "a preempted request is computed again"},
    {"--moe-backend", Arity::one, kOwnKernels},
    {"--attention-backend", Arity::one, kOwnKernels},
    {"--attention-config", Arity::one, kOwnKernels},
    {"--kernel-config", Arity::one, kOwnKernels},
    {"--compilation-config", Arity::one, kOwnKernels},
    {"--optimization-level", Arity::one, kOwnKernels},
    {"--performance-mode", Arity::one, kOwnKernels},
    {"--cudagraph-capture-sizes", Arity::many, kOwnKernels},
    {"--max-cudagraph-capture-size", Arity::one, kOwnKernels},
    {"--max-seq-len-to-capture", Arity::one, kOwnKernels},
    {"--disable-cascade-attn", Arity::none, kOwnKernels},
    {"--enable-flashinfer-autotune", Arity::none, kOwnKernels},
    {"--model-impl", Arity::one, kOwnKernels},
    {"--guided-decoding-backend", Arity::one, "grammars always run on llguidance"},
    {"--enable-chunked-prefill", Arity::none, kOwnScheduler},
    {"--async-scheduling", Arity::none, kOwnScheduler},
    {"--num-scheduler-steps", Arity::one, kOwnScheduler},
    {"--long-prefill-token-threshold", Arity::one, kOwnScheduler},
    {"--prefix-caching-hash-algo", Arity::one, "prefixes have a keyed hash of their own"},
    {"--distributed-executor-backend", Arity::one, kOwnRanks},
    {"--disable-custom-all-reduce", Arity::none, kOwnRanks},
    {"--all2all-backend", Arity::one, kOwnRanks},
    {"--master-addr", Arity::one, kOwnRanks},
    {"--master-port", Arity::one, kOwnRanks},
    {"--max-parallel-loading-workers", Arity::one, kOwnLoader},
    {"--safetensors-load-strategy", Arity::one, kOwnLoader},
    {"--config-format", Arity::one, kOwnLoader},
    {"--tokenizer-mode", Arity::one, kOwnLoader},
    {"--limit-mm-per-prompt", Arity::one, kTextOnly},
    {"--mm-processor-kwargs", Arity::one, kTextOnly},
    {"--mm-processor-cache-gb", Arity::one, kTextOnly},
    {"--mm-processor-cache-type", Arity::one, kTextOnly},
    {"--mm-encoder-tp-mode", Arity::one, kTextOnly},
    {"--skip-mm-profiling", Arity::none, kTextOnly},
    {"--allowed-local-media-path", Arity::one, kTextOnly},
    {"--api-server-count", Arity::one, kOwnServer},
    {"--uvicorn-log-level", Arity::one, kOwnServer},
    {"--disable-fastapi-docs", Arity::none, kOwnServer},
    {"--max-log-len", Arity::one, kOwnServer},
    {"--allowed-methods", Arity::one, kOwnServer},
    {"--allowed-headers", Arity::one, kOwnServer},
    {"--enable-server-load-tracking", Arity::none, kOwnServer},
    {"--disable-access-log-for-endpoints", Arity::one, kOwnServer},
    {"--disable-frontend-multiprocessing", Arity::none, kOwnServer},
    {"--enable-log-outputs", Arity::none, kOwnServer},
    {"--otlp-traces-endpoint", Arity::one, kOwnServer},
    {"--disable-hybrid-kv-cache-manager", Arity::none, "a sliding layer always holds only its window"},
    {"--ignore-patterns", Arity::many, kOwnLoader},
    {"--disable-log-requests", Arity::none, "requests are logged only with --enable-log-requests"},
});

struct LackedFlag {
  std::string_view name;
  Arity arity;
  std::string_view feature;
  std::string_view harmless_values;  // these ask for nothing, and are accepted
};

inline constexpr auto kLackedFlags = std::to_array<LackedFlag>({
    {"--enable-lora", Arity::none, "LoRA adapters"},
    {"--lora-modules", Arity::many, "LoRA adapters"},
    {"--max-loras", Arity::one, "LoRA adapters"},
    {"--max-lora-rank", Arity::one, "LoRA adapters"},
    {"--speculative-config", Arity::one, "speculative decoding"},
    {"--speculative-model", Arity::one, "speculative decoding"},
    {"--num-speculative-tokens", Arity::one, "speculative decoding"},
    {"--pipeline-parallel-size", Arity::one, "pipeline stages; use --tensor-parallel-size", "1"},
    {"--data-parallel-size", Arity::one, "data-parallel replicas; start one server for each", "1"},
    {"--nnodes", Arity::one, "launcher of its own; start several machines with mpirun", "1"},
    {"--node-rank", Arity::one, "launcher of its own; start several machines with mpirun", "0"},
    {"--cpu-offload-gb", Arity::one, "offloading of weights", "0 0.0"},
    {"--decode-context-parallel-size", Arity::one, "context parallelism", "1"},
    {"--rope-scaling", Arity::one, "such flag; give rope_scaling in --hf-overrides"},
    {"--rope-theta", Arity::one, "such flag; give rope_theta in --hf-overrides"},
    {"--disable-sliding-window", Arity::none, "such flag; set --max-model-len to the window"},
    {"--num-gpu-blocks-override", Arity::one, "such flag; use --kv-cache-memory-bytes"},
    {"--allow-credentials", Arity::none, "CORS with credentials; send the key as a bearer token"},
    {"--kv-transfer-config", Arity::one, "transfer of the KV cache"},
    {"--calculate-kv-scales", Arity::none, "calibration of KV scales"},
    {"--logprobs-mode", Arity::one, "log-probabilities but raw_logprobs", "raw_logprobs"},
    {"--runner", Arity::one, "runner but generate", "generate auto"},
    {"--task", Arity::one, "task but generate", "generate auto"},
    {"--tool-parser-plugin", Arity::one, "Python plug-ins"},
    {"--reasoning-parser-plugin", Arity::one, "Python plug-ins"},
    {"--logits-processors", Arity::many, "Python plug-ins"},
    {"--middleware", Arity::many, "Python plug-ins"},
    {"--enable-sleep-mode", Arity::none, "sleep mode"},
    {"--response-role", Arity::one, "role for replies but assistant", "assistant"},
    {"--ssl-ca-certs", Arity::one, "client certificates"},
    {"--ssl-cert-reqs", Arity::one, "client certificates", "0"},
});

}  // namespace nibble
