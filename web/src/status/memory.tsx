import type { Memory } from "../api";
import { countOf, formatBytes } from "../format";

const PARTS = [
  ["weight_bytes", "Weights"],
  ["cache_bytes", "KV cache"],
  ["workspace_bytes", "Workspace"],
  ["expert_cache_bytes", "Cache of experts"],
] as const;

export function MemoryPlan({ memory }: { memory: Memory }) {
  const { stages } = memory;
  const each = memory.ranks.length / stages.length;
  const ranks = stages.flatMap(({ budget_bytes }, stage) =>
    memory.ranks.slice(stage * each, (stage + 1) * each).map((rank, number) => ({
      ...rank,
      budget_bytes,
      label: `${stages.length > 1 ? `Stage ${stage}: ` : ""}${each > 1 ? `Rank ${number}: ` : ""}`,
    })),
  );
  const parts = ranks.some((rank) => rank.expert_cache_bytes > 0) ? PARTS : PARTS.slice(0, -1);
  const whole = Math.max(...ranks.flatMap((rank) => [rank.budget_bytes, rank.total_bytes]));
  return (
    <section class="card memory" aria-label="Memory">
      <h2>Memory</h2>
      <p>
        On {memory.device}, with room for {countOf(memory.max_concurrency, "sequence")} of{" "}
        {countOf(memory.context, "token")} at once{memory.replicas > 1 && `, in each of ${memory.replicas} replicas`}.
      </p>
      {[...ranks.entries()].map(([number, rank]) => (
        <div key={number} class="rank">
          <div class="stack" aria-hidden="true">
            {parts.map(([field], index) => (
              <i key={field} class={`series-${index}`} style={{ width: `${(100 * rank[field]) / whole}%` }} />
            ))}
          </div>
          <ul class="legend">
            {parts.map(([field, name], index) => (
              <li key={field}>
                <i class={`series-${index}`} /> {name} <b>{formatBytes(rank[field])}</b>
              </li>
            ))}
            <li class="total">
              {rank.label}
              {formatBytes(rank.total_bytes)} of {formatBytes(rank.budget_bytes)}
            </li>
          </ul>
        </div>
      ))}
    </section>
  );
}
