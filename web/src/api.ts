import * as storage from "./storage";

export interface Matrix {
  layer: number | null;
  role: string;
  precision: string;
  bits: number;
  parameters: number;
}

export interface Memory {
  device: string;
  context: number;
  max_concurrency: number;
  ranks: Record<`${"weight" | "cache" | "workspace" | "expert_cache" | "total"}_bytes`, number>[];
  stages: { budget_bytes: number }[];
  replicas: number;
}

/** An entry of /plan. */
export interface Plan {
  names: string[];
  chats: boolean;
  task: "generate" | "embed" | "score";
  family: string;
  layers: number;
  parameters: number;
  quantization: string;
  weight_bytes: number;
  bits_per_weight: number;
  speculation: string | null;
  images: { max_tokens: number } | null;
  sampling: Record<string, number>;
  memory: Memory;
  precision: { matrices: string; precision: string }[];
  matrices: Matrix[];
}

export interface Model {
  id: string;
  /** Of an adapter, the model that it adapts. */
  base?: string;
  plan: Plan;
  /** The `engine` label of its metrics. */
  engine: number;
}

export interface Chunk {
  choices?: { delta: { content?: string | null; reasoning?: string | null }; finish_reason: string | null }[];
  usage?: { completion_tokens: number } | null;
  error?: { message: string; code: number };
}

export class ApiError extends Error {
  constructor(
    readonly status: number,
    cause: string,
  ) {
    super(explain(status, cause));
  }
}

export const UNREACHABLE = 0;

function explain(status: number, cause: string): string {
  if (status === UNREACHABLE) return `${cause} Check that nibble is still running, then try again.`;
  if (status === 401) return "The server does not accept this API key. Reload the page to enter another.";
  if (cause.includes("maximum context length")) {
    return `${cause} Edit a message to make it shorter, or start a new chat.`;
  }
  const sentence = cause.charAt(0).toUpperCase() + cause.slice(1).replace(/[^.]$/, "$&.");
  if (/takes text only|--limit-mm-per-prompt/.test(cause)) {
    return `${sentence} Edit a message to remove images, or start a new chat.`;
  }
  if (status === 404) return `${sentence} Reload the page to see what is served now.`;
  if (status >= 500) return `${sentence} Look at the server's log, then try again.`;
  return sentence;
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

// The page is at the API's root, whatever prefix a proxy has given that.
const ROOT = `${location.origin}${location.pathname.replace(/\/?$/, "/")}`;
const KEY_ENTRY = `nibble:key:${ROOT}`;
let key = storage.read(KEY_ENTRY, "sessionStorage") ?? storage.read(KEY_ENTRY) ?? "";

export function hasKey(): boolean {
  return key !== "";
}

/** An empty key forgets it. Unless it is to be remembered, it lasts as long as the tab. */
export function setKey(value: string, remember = false): void {
  key = value;
  storage.write(KEY_ENTRY, value || null, "sessionStorage");
  storage.write(KEY_ENTRY, (remember && value) || null);
}

async function causeOf(response: Response): Promise<string> {
  const body: Chunk | null = await response.json().catch(() => null);
  return body?.error?.message ?? `the server, or a proxy before it, answered ${response.status}`;
}

export async function request(path: string, body?: object, signal?: AbortSignal): Promise<Response> {
  const headers = new Headers(body && { "Content-Type": "application/json" });
  // A header holds bytes. Authorization is left free for a proxy's own login.
  if (key) headers.set("X-Api-Key", String.fromCharCode(...new TextEncoder().encode(key)));
  const options = { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal };
  const response = await fetch(ROOT + path, options).catch(() => {
    throw new ApiError(UNREACHABLE, "The server cannot be reached.");
  });
  if (!response.ok) throw new ApiError(response.status, await causeOf(response));
  return response;
}

export async function loadModels(): Promise<Model[]> {
  const listed: { data: { id: string; parent: string | null }[] } = await (await request("v1/models")).json();
  const { models: plans }: { models: Plan[] } = await (await request("plan")).json();
  return listed.data.flatMap(({ id, parent }) => {
    const engine = plans.findIndex((plan) => plan.names.includes(parent ?? id));
    const plan = plans[engine];
    return plan ? [{ id, base: parent ?? undefined, plan, engine }] : [];
  });
}

/** Gives the chunks of a streamed reply, as many at a time as have arrived. */
export async function* streamChat(body: object, signal: AbortSignal): AsyncGenerator<Chunk[]> {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await request("v1/chat/completions", streamed, signal);
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const piece = await reader?.read().catch(() => undefined);
    if (piece?.value === undefined) throw new ApiError(UNREACHABLE, "The connection broke before the reply ended.");
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop() ?? "";
    const chunks = lines.filter((line) => line.startsWith("data: {")).map((line): Chunk => JSON.parse(line.slice(6)));
    yield chunks;
    const error = chunks.at(-1)?.error;
    if (error) throw new ApiError(error.code, error.message);
    if (lines.includes("data: [DONE]")) return;
  }
}
