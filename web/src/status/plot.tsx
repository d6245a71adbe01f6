import type { Interval } from "./metrics";

export interface PlotSpec {
  title: string;
  format: (value: number) => string;
  /** The axis reaches at least this high. */
  least: number;
  series: { name: string; value: (interval: Interval) => number }[];
}

// The drawing's own units. It is stretched to its box.
const WIDTH = 100;
const HEIGHT = 100;
const MIN_SECONDS = 20;

type Point = [x: number, value: number];

/** The first of 1, 2, 5, 10, 20... that covers both. */
function axisTop(most: number, least: number): number {
  const decade = 10 ** Math.floor(Math.log10(Math.max(most, least)));
  return decade * ([1, 2, 5].find((step) => step * decade >= Math.max(most, least)) ?? 10);
}

/** A line breaks where there was nothing to measure. */
function runsOf(points: Point[]): Point[][] {
  const runs: Point[][] = [[]];
  for (const point of points) {
    if (Number.isNaN(point[1])) runs.push([]);
    else runs.at(-1)?.push(point);
  }
  return runs.filter((run) => run.length > 0);
}

function Trace({ points, top, index }: { points: Point[]; top: number; index: number }) {
  const runs = runsOf(points);
  const through = (run: Point[]) =>
    run.map(([x, value]) => `${x.toFixed(2)} ${(HEIGHT * (1 - value / top)).toFixed(2)}`);
  const line = (run: Point[]) => `M${through(run).join("L")}h0`;
  const area = (run: Point[]) => `${line(run)}V${HEIGHT}H${run[0]?.[0].toFixed(2)}Z`;
  return (
    <g class={`series-${index}`}>
      {index === 0 && <path class="area" d={runs.map(area).join("")} />}
      <path class="line" d={runs.map(line).join("")} />
      <path
        class="line dots"
        d={runs
          .filter((run) => run.length === 1)
          .map(line)
          .join("")}
      />
    </g>
  );
}

export function Plot({ spec, intervals, note }: { spec: PlotSpec; intervals: Interval[]; note?: string }) {
  const now = intervals.at(-1)?.to.seconds ?? 0;
  const seconds = Math.max(now - (intervals[0]?.to.seconds ?? 0), MIN_SECONDS);
  const traces = spec.series.map(({ name, value }) => {
    const points = intervals.map((one): Point => [WIDTH * (1 - (now - one.to.seconds) / seconds), value(one)]);
    return { name, points, values: points.map((point) => point[1]).filter(Number.isFinite) };
  });
  const top = axisTop(Math.max(...traces.flatMap(({ values }) => values)), spec.least);
  return (
    <figure class="card plot" aria-label={spec.title}>
      <figcaption>{spec.title}</figcaption>
      <dl>
        {traces.map(({ name, values }, index) => (
          <div key={name} class={`series-${index}`}>
            <dt>{name}</dt>
            <dd>{values.length > 0 ? spec.format(values.at(-1) ?? 0) : "–"}</dd>
          </div>
        ))}
      </dl>
      {note ? (
        <p>{note}</p>
      ) : (
        <div class="canvas" aria-hidden="true">
          <span>{spec.format(top)}</span>
          <span class="span">last {Math.round(seconds)} s</span>
          <svg viewBox={`0 0 ${WIDTH} ${HEIGHT}`} preserveAspectRatio="none" aria-hidden="true">
            {traces
              .map(({ name, points }, index) => <Trace key={name} points={points} top={top} index={index} />)
              .reverse()}
          </svg>
        </div>
      )}
    </figure>
  );
}
