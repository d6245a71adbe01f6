import type { Memory } from "../api";
import { countOf, formatBytes } from "../format";

const PARTS = [
  ["weight_bytes", "Weights"],
  ["cache_bytes", "KV cache"],
  ["workspace_bytes", "Workspace"],
] as const;

export function MemoryPlan({ memory }: { memory: Memory }) {
  const { ranks } = memory;
  const whole = Math.max(memory.budget_bytes, ...ranks.map((rank) => rank.total_bytes));
  return (
    <section class="card memory" aria-label="Memory">
      <h2>Memory</h2>
      <p>
        On {memory.device}, with room for {countOf(memory.max_concurrency, "sequence")} of{" "}
        {countOf(memory.context, "token")} at once.
      </p>
      {[...ranks.entries()].map(([number, rank]) => (
        <div key={number} class="rank">
          <div class="stack" aria-hidden="true">
            {PARTS.map(([field], index) => (
              <i key={field} class={`series-${index}`} style={{ width: `${(100 * rank[field]) / whole}%` }} />
            ))}
          </div>
          <ul class="legend">
            {PARTS.map(([field, name], index) => (
              <li key={field}>
                <i class={`series-${index}`} /> {name} <b>{formatBytes(rank[field])}</b>
              </li>
            ))}
            <li class="total">
              {ranks.length > 1 && `Rank ${number}: `}
              {formatBytes(rank.total_bytes)} of {formatBytes(memory.budget_bytes)}
            </li>
          </ul>
        </div>
      ))}
    </section>
  );
}
