import type { Model } from "../api";
import { formatBytes, formatCount } from "../format";
import { MemoryPlan } from "./memory";
import { type History, intervalsOf } from "./metrics";
import { Plot } from "./plot";
import { DRAFTS, PLOTS } from "./plots";
import { PrecisionMap } from "./precision";

const NO_DRAFTS = "Speculative decoding is off for this model.";

export function StatusView({ model: { plan, engine }, history }: { model: Model; history: History }) {
  const intervals = intervalsOf(history.scrapes, engine, plan.memory.replicas);
  const facts = {
    Family: plan.family,
    Layers: plan.layers,
    Parameters: formatCount(plan.parameters),
    "On disk": formatBytes(plan.weight_bytes),
    "Stored bits a weight": plan.bits_per_weight.toFixed(2),
    Context: plan.memory.context.toLocaleString("en"),
  };
  return (
    <div class="scroller">
      <div class="status">
        <dl class="facts">
          {Object.entries(facts).map(([name, value]) => (
            <div key={name}>
              <dt>{name}</dt>
              <dd>{value}</dd>
            </div>
          ))}
        </dl>
        {history.failure && (
          <p class="notice error" role="alert">
            The plots have stopped, as /metrics cannot be read. {history.failure}
          </p>
        )}
        {intervals.at(-1)?.gauge("model_loaded") === 0 && (
          <p class="notice">This model is not in memory now. A request for it loads it.</p>
        )}
        <section class="plots" aria-label="Live plots">
          {PLOTS.map((spec) => (
            <Plot
              key={spec.title}
              spec={spec}
              intervals={intervals}
              note={spec === DRAFTS && !plan.speculation ? NO_DRAFTS : undefined}
            />
          ))}
        </section>
        <PrecisionMap key={engine} plan={plan} />
        <MemoryPlan memory={plan.memory} />
      </div>
    </div>
  );
}
