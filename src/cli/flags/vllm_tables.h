#pragma once

#include <array>
#include <string_view>

// What vLLM 0.36 and its forerunners take, and nibble does not implement.
namespace nibble {

struct VllmSettings {
  std::string_view reason;
  // A switch is `name`. `name=` takes a value, and `name=...` several. In `name=a|b`, those values ask for nothing.
  std::string_view names;
};

// None of them can change a result.
inline constexpr auto kIgnoredFlags = std::to_array<VllmSettings>({
    {"nibble never runs a checkpoint's code", "trust-remote-code code-revision="},
    {"reasoning is always parsed", "enable-reasoning"},
    {"a page always holds 16 tokens", "block-size= prefix-match-unit="},
    {"a preempted request is computed again", "swap-space= preemption-mode="},
    {"the prefix cache in host memory is nibble's own", "kv-offloading-backend="},
    {"nibble chooses its own kernels",
     "moe-backend= linear-backend= attention-backend= attention-config= kernel-config= compilation-config= "
     "optimization-level= performance-mode= cudagraph-capture-sizes=... cuda-graph-sizes=... "
     "max-cudagraph-capture-size= max-seq-len-to-capture= disable-cascade-attn enable-flashinfer-autotune "
     "model-impl= ir-op-priority= monokernel sparse-indexer-topk-backend= use-fp64-gumbel enable-cumem-allocator "
     "jit-monitor-mode= jit-monitor-verbose kv-sharing-fast-prefill override-attention-dtype= engram-config="},
    {"grammars always run on llguidance", "guided-decoding-backend= guided-decoding-disable-fallback"},
    {"nibble always prefills in chunks and plans ahead",
     "enable-chunked-prefill async-scheduling async-scheduling-depth= num-scheduler-steps= max-num-partial-prefills= "
     "max-long-partial-prefills= long-prefill-token-threshold= long-prefill-token-threshold-adaptive "
     "scheduler-reserve-full-isl watermark= prefill-schedule-interval= cache-aware-admission-window= "
     "cache-aware-admission-threshold= scheduler-delay-factor= multi-step-stream-outputs disable-async-output-proc "
     "num-lookahead-slots="},
    {"prefixes have a keyed hash of their own", "prefix-caching-hash-algo="},
    {"nibble lays out its own cache",
     "disable-hybrid-kv-cache-manager enable-extensible-kv-cache prefix-cache-retention-interval= swa-bounded-replay "
     "use-v2-block-manager"},
    {"nibble's ranks are threads, or processes of mpirun",
     "distributed-executor-backend= disable-custom-all-reduce all2all-backend= master-addr= master-port= numa-bind "
     "numa-bind-nodes=... numa-bind-cpus=... enable-hc-sp enable-batch-sharded-sampling enable-ep-weight-filter "
     "enable-shm-tensor-arena enable-dbo ubatch-size= dbo-decode-token-threshold= dbo-prefill-token-threshold= "
     "dbo-schedule= enable-eplb eplb-config= expert-placement-strategy= ray-workers-use-nsight worker-use-ray"},
    {"--step-timeout ends a step that is stuck",
     "distributed-timeout-seconds= cpu-distributed-timeout-seconds= all2all-timeout-seconds= watchdog-config="},
    {"it tunes vLLM's own pipeline, data or context parallelism",
     "dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= "
     "pp-microbatch-min-tokens= data-parallel-address= data-parallel-rpc-port= data-parallel-backend= "
     "data-parallel-coordinator-startup-timeout-seconds= data-parallel-supervisor-port= "
     "dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold= "
     "dp-sync-interval= disable-nccl-for-dp-synchronization elastic-ep-max-dp-size= enable-prefill-hold "
     "prefill-hold-ttft-weight= prefill-hold-max-wait= aggregate-engine-logging fault-tolerance-config= "
     "headless-client-handshake-address="},
    {"every adapter stays in the host's memory", "max-cpu-loras="},
    {"adapters follow --dtype", "lora-dtype="},
    {"nibble chooses how to hold and multiply adapters",
     "max-expert-lora-rank= lora-split-k-reduction= fully-sharded-loras specialize-active-lora "
     "enable-mixed-moe-lora-format enable-moe-shared-loras"},
    {"an adapter that changes embeddings, a head or a tower is refused",
     "lora-extra-vocab-size= enable-tower-connector-lora enable-lora-embedding-modules max-lora-cls-labels="},
    {"it tunes vLLM's own offloading, transfer or sleep",
     "offload-backend= cpu-offload-params=... offload-params=... offload-num-in-group= offload-prefetch-step= "
     "max-num-inflight-kv-loads= max-async-kv-loads-per-step= sleep-mode-backend= sleep-mode-offload-cudagraph "
     "sleep-preserve-parameter-names=... enable-nccl-comm-suspend"},
    {"nibble has its own recurrent kernels, and keeps their state in float32",
     "mamba-backend= mamba-prefill-backend= mamba-ssu-algorithm= mamba-cache-dtype= mamba-ssm-cache-dtype= "
     "mamba-cache-mode= mamba-block-size= mamba-cache-philox-rounds= enable-mamba-cache-stochastic-rounding "
     "enable-mamba-shared-prefix-checkpoint use-replayssm replayssm-buffer-len= gdn-prefill-backend= "
     "kda-prefill-backend= kda-decode-backend="},
    {"nibble always reads safetensors, config.json and the checkpoint's tokenizer",
     "config-format= tokenizer-mode= ignore-patterns=... max-parallel-loading-workers= safetensors-load-strategy= "
     "safetensors-prefetch-num-threads= safetensors-prefetch-block-size= shuffle-safetensors-files "
     "model-loader-extra-config= use-tqdm-on-load release-weight-page-cache pt-load-map-location= "
     "allow-deprecated-quantization model-share-config= cohere-format="},
    {"nibble has one way to read images, and reads no audio or video",
     "media-io-kwargs= enable-mm-embeds "
     "interleave-mm-strings skip-mm-profiling trust-request-mm-kwargs disable-chunked-mm-input "
     "disable-mm-preprocessor-cache encoder-cache-size= video-pruning-rate= video-pruning-method= "
     "mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device= mm-hasher-algorithm= "
     "mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-encoder-tp-mode= mm-encoder-attn-backend= "
     "mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= mm-encoder-fp8-scale-save-path= "
     "mm-encoder-fp8-scale-save-margin= mm-encoder-fp8-scale-save-every-wrap mm-tensor-ipc= mm-tensor-refs-config= "
     "mm-ipc-gpu-memory-gb= mm-device-do-normalize ec-events-config= ec-manager-config="},
    {"nibble's server has no such setting",
     "api-server-count= renderer-num-workers= tokenizer-pool-size= disable-frontend-multiprocessing stream-interval= "
     "allowed-methods= allowed-headers= enable-request-id-headers "
     "enable-server-load-tracking fingerprint-mode= fingerprint-value= endpoint-plugin-stop-timeout= "
     "fail-on-environ-validation"},
    {"nibble's limits on requests are fixed",
     "h11-max-incomplete-event-size= h11-max-header-count= max-tokenize-tokens= max-num-queued-tokens="},
    {"it concerns a route that nibble lacks",
     "disable-fastapi-docs enable-offline-docs enable-tokenizer-info-endpoint enable-flash-late-interaction "
     "cohere-is-reasoning-model anthropic-disabled-thinking-effort="},
    {"requests are logged only with --enable-log-requests", "disable-log-requests"},
    {"nibble's log and metrics have no such setting",
     "logging-config= log-config-file= uvicorn-log-level= disable-access-log-for-endpoints= max-log-len= "
     "enable-log-outputs enable-log-deltas log-error-stack enable-logging-iteration-details otlp-traces-endpoint= "
     "collect-detailed-traces=... show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample= "
     "custom-histogram-buckets= cudagraph-metrics enable-mfu-metrics enable-per-request-metrics "
     "per-request-spec-decode-metrics= enable-layerwise-nvtx-tracing profiler-config="},
});

// In these two, the reason follows "nibble has no".
inline constexpr auto kLackedFlags = std::to_array<VllmSettings>({
    {"adapters that an input turns on; name one as the model", "default-mm-loras="},
    {"replicas but those of --data-parallel-size; put a router before a server on each machine",
     "data-parallel-size-local=1 data-parallel-rank=0 data-parallel-start-rank=0 "
     "data-parallel-hybrid-lb data-parallel-external-lb data-parallel-multi-port-external-lb enable-elastic-ep "
     "enable-fault-tolerance"},
    {"launcher of its own; start several machines with mpirun", "nnodes=1 node-rank=0 headless"},
    {"context parallelism", "decode-context-parallel-size=1 prefill-context-parallel-size=1"},
    {"prefetching of offloaded weights; use --cpu-offload-gb", "offload-group-size=0"},
    {"such flag; give rope_scaling in --hf-overrides", "rope-scaling="},
    {"such flag; give rope_theta in --hf-overrides", "rope-theta="},
    {"such flag; give the differences in --hf-overrides", "hf-config-path="},
    {"such flag; set --max-model-len to the window", "disable-sliding-window"},
    {"such flag; use --kv-cache-memory-bytes", "num-gpu-blocks-override="},
    {"such flag; a request can ban tokens with logit_bias", "masked-token-ids=..."},
    {"such flag; a request can leave out its tools", "exclude-tools-when-tool-choice-none"},
    {"such flag; a request can mark its tools as strict", "tool-strict-level=auto"},
    {"such flag; a request can give the effort that its template knows", "reasoning-effort-map="},
    {"such flag; use --reasoning-parser", "reasoning-config="},
    {"such flag; a request can ask in structured_outputs",
     "guided-decoding-disable-any-whitespace guided-decoding-disable-additional-properties"},
    {"such flag; use --quantization or --quantize-rest", "quantization-config="},
    {"calibration of KV scales", "calculate-kv-scales"},
    {"KV cache of mixed types", "kv-cache-dtype-skip-layers=..."},
    {"transfer of caches, or events about them",
     "kv-transfer-config= kv-events-config= ec-transfer-config= enable-prompt-token-ids"},
    {"disaggregated serving", "tokens-only enable-scale-out mm-encoder-only"},
    {"updating of weights while it runs", "weight-transfer-config="},
    {"sleep mode", "enable-sleep-mode checkpoint-prepare-on-startup"},
    {"log-probabilities but raw_logprobs", "logprobs-mode=raw_logprobs"},
    {"outputs but tokens and their log-probabilities",
     "enable-return-routed-experts return-sampling-mask aux-output-config="},
    {"inputs but text, images and token ids", "enable-prompt-embeds enable-trace-replay enable-prompt-adapter"},
    {"watermarking", "watermark-config="},
    {"diffusion models", "diffusion-config="},
    {"Python plug-ins",
     "tool-parser-plugin= reasoning-parser-plugin= io-processor-plugin= logits-processors=... "
     "logits-processor-pattern= middleware=... model-class-overrides= scheduler-cls= worker-cls=auto "
     "worker-extension-cls= additional-config="},
    {"tools of its own", "tool-server="},
    {"gRPC server", "grpc grpc-port="},
    {"role for replies but assistant", "response-role=assistant"},
    {"CORS with credentials; send the key as a bearer token", "allow-credentials"},
    {"client certificates", "ssl-ca-certs= ssl-cert-reqs=0"},
    {"choice of ciphers but OpenSSL's own configuration", "ssl-ciphers="},
    {"reloading of certificates", "enable-ssl-refresh"},
});

inline constexpr auto kLackedVariables = std::to_array<VllmSettings>({
    {"way to download from ModelScope; give a folder", "VLLM_USE_MODELSCOPE"},
    {"redirection of models; give the folder itself", "VLLM_MODEL_REDIRECT_PATH"},
    {"mode whose results are sure not to depend on the batch", "VLLM_BATCH_INVARIANT"},
    {"such setting; the chat template writes the system message",
     "VLLM_SYSTEM_START_DATE VLLM_GPT_OSS_HARMONY_SYSTEM_INSTRUCTIONS"},
    {"such setting; a request can leave its tools not strict", "VLLM_ENFORCE_STRICT_TOOL_CALLING=1|true"},
    {"mode that quantizes activations just as a checkpoint declares", "VLLM_STRICT_QUANT_SCHEME"},
    {"such setting; use --quantization or --quantize-rest",
     "VLLM_HUMMING_ONLINE_QUANT_CONFIG VLLM_HUMMING_INPUT_QUANT_CONFIG VLLM_FP8_MOE_REQUANT"},
    {"simulated routing", "VLLM_MOE_ROUTING_SIMULATION_STRATEGY"},
    {"such setting; use --data-parallel-size", "VLLM_DP_SIZE=1"},
    {"resolvers of adapters; use --lora-modules or /v1/load_lora_adapter",
     "VLLM_LORA_RESOLVER_CACHE_DIR VLLM_LORA_RESOLVER_HF_REPO_LIST"},
    {"such setting; list the names in --served-model-name", "VLLM_SKIP_MODEL_NAME_VALIDATION"},
});

}  // namespace nibble
