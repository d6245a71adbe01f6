import { formatNumber, formatSeconds, formatShare } from "../format";
import type { PlotSpec } from "./plot";

export const DRAFTS: PlotSpec = {
  title: "Drafts",
  format: formatShare,
  least: 1,
  series: [
    {
      name: "accepted",
      value: (one) => one.ratio("spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"),
    },
  ],
};

export const PLOTS: PlotSpec[] = [
  {
    title: "Generation",
    format: formatNumber,
    least: 10,
    series: [{ name: "tokens/s", value: (one) => one.rate("generation_tokens_total") }],
  },
  {
    title: "Prefill",
    format: formatNumber,
    least: 10,
    series: [{ name: "tokens/s", value: (one) => one.rate("prefill_tokens_total") }],
  },
  {
    title: "Time to first token",
    format: formatSeconds,
    least: 0.01,
    series: [{ name: "mean", value: (one) => one.mean("time_to_first_token_seconds") }],
  },
  {
    title: "Time between tokens",
    format: formatSeconds,
    least: 0.001,
    series: [{ name: "mean", value: (one) => one.mean("inter_token_latency_seconds") }],
  },
  {
    title: "Queue",
    format: formatNumber,
    least: 2,
    series: [
      { name: "running", value: (one) => one.gauge("num_requests_running") },
      { name: "waiting", value: (one) => one.gauge("num_requests_waiting") },
    ],
  },
  {
    title: "KV cache",
    format: formatShare,
    least: 0.01,
    series: [
      { name: "full", value: (one) => one.meanGauge("kv_cache_usage_perc") },
      { name: "hits", value: (one) => one.ratio("prefix_cache_hits_total", "prefix_cache_queries_total") },
    ],
  },
  DRAFTS,
  {
    title: "HTTP errors/s",
    format: formatNumber,
    least: 1,
    series: [
      { name: "4xx", value: (one) => one.errorRate("refused") },
      { name: "5xx", value: (one) => one.errorRate("failed") },
    ],
  },
];
