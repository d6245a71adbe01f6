import { useMemo, useState } from "preact/hooks";
import type { Matrix, Plan } from "../api";
import { formatCount, formatShare } from "../format";

// Narrow codes are warm, 8-bit ones green, and floats cool. Forms of one width take its colours in turn.
const PALETTES: [mostBits: number, colours: string[]][] = [
  [3, ["#d6455d", "#a8326e", "#f08a9b"]],
  [4, ["#e8702a", "#f2b13d", "#b04e17", "#f5a07a"]],
  [7, ["#a3b82e", "#6f8a1f"]],
  [8, ["#1fa392", "#6fd0b4", "#14736f"]],
  [16, ["#7f93c2", "#a9b8dc"]],
  [Number.POSITIVE_INFINITY, ["#9a7fc9", "#6c54a3"]],
];
const MAX_LAYER_LABELS = 12;

interface Form {
  colour: string;
  share: number;
}

/** By their names, the largest first. */
function formsOf(matrices: Matrix[]): Map<string, Form> {
  const sizes = new Map<string, Matrix>();
  for (const matrix of matrices) {
    const parameters = matrix.parameters + (sizes.get(matrix.precision)?.parameters ?? 0);
    sizes.set(matrix.precision, { ...matrix, parameters });
  }
  const total = matrices.reduce((sum, { parameters }) => sum + parameters, 0);
  const taken = new Map<string[], number>();
  const forms = new Map<string, Form>();
  for (const { precision, bits, parameters } of [...sizes.values()].sort((a, b) => b.parameters - a.parameters)) {
    const colours = PALETTES.find(([mostBits]) => bits <= mostBits)?.[1] ?? [];
    const turn = taken.get(colours) ?? 0;
    taken.set(colours, turn + 1);
    forms.set(precision, { colour: colours[turn % colours.length] ?? "", share: parameters / total });
  }
  return forms;
}

function describe({ layer, role, precision, parameters }: Matrix): string {
  const size = parameters > 0 ? `${formatCount(parameters)} weights` : "tied to the embedding";
  return `${layer === null ? "" : `Layer ${layer}, `}${role}: ${precision}, ${size}`;
}

function Grid({ plan, forms, onPoint }: { plan: Plan; forms: Map<string, Form>; onPoint: (matrix?: Matrix) => void }) {
  const layers = Math.max(...plan.matrices.map(({ layer }) => (layer ?? 0) + 1));
  const roles = [...new Set(plan.matrices.map(({ role }) => role))];
  const every = Math.ceil(layers / MAX_LAYER_LABELS);
  const labelled = [...Array(layers).keys()].filter((layer) => layer % every === 0);
  const summary = plan.precision.map(({ matrices, precision }) => `${matrices}: ${precision}`).join(". ");
  return (
    <div
      class={layers > 24 ? "grid dense" : "grid"}
      role="img"
      aria-label={summary}
      style={{ gridTemplateColumns: `auto repeat(${layers}, minmax(0, 1fr))` }}
      onPointerLeave={(event) => event.pointerType === "mouse" && onPoint()}
    >
      {roles.map((role, row) => (
        <span key={role} class="role" style={{ gridRow: row + 1 }}>
          {role}
        </span>
      ))}
      {plan.matrices.map((matrix) => (
        <i
          key={`${matrix.layer} ${matrix.role}`}
          onPointerEnter={() => onPoint(matrix)}
          style={{
            gridRow: roles.indexOf(matrix.role) + 1,
            gridColumn: matrix.layer === null ? "2 / -1" : matrix.layer + 2,
            background: forms.get(matrix.precision)?.colour,
          }}
        />
      ))}
      <span class="role" style={{ gridRow: roles.length + 1 }}>
        layer
      </span>
      {labelled.map((layer) => (
        <span key={layer} class="layer" style={{ gridRow: roles.length + 1, gridColumn: layer + 2 }}>
          {layer}
        </span>
      ))}
    </div>
  );
}

/** How every matrix is stored: a row for each kind, and a column for each layer. */
export function PrecisionMap({ plan }: { plan: Plan }) {
  const [pointed, setPointed] = useState<Matrix>();
  const forms = useMemo(() => formsOf(plan.matrices), [plan]);
  // The plots beside it change every second, and it has hundreds of cells.
  const grid = useMemo(() => <Grid plan={plan} forms={forms} onPoint={setPointed} />, [plan, forms]);
  return (
    <section class="card precision" aria-label="Precision">
      <h2>Precision</h2>
      <p>{pointed ? describe(pointed) : `The checkpoint is ${plan.quantization}.`}</p>
      {grid}
      <ul class="legend">
        {[...forms].map(([name, { colour, share }]) => (
          <li key={name}>
            <i style={{ background: colour }} /> {name} <b>{formatShare(share)}</b>
          </li>
        ))}
      </ul>
    </section>
  );
}
