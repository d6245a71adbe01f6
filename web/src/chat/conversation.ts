/** A conversation as it is stored. A change that older pages would misread needs a new VERSION, and a migration. */

const VERSION = 1;

export interface Message {
  role: "user" | "assistant";
  content: string;
  /** data: URLs. */
  images?: string[];
  reasoning?: string;
  model?: string;
  /** Absent while the reply streams, and if it was stopped. */
  finishReason?: string;
  tokens?: number;
  tokensPerSecond?: number;
  firstTokenSeconds?: number;
}

export interface Conversation {
  version: typeof VERSION;
  id: string;
  updated: number;
  model: string;
  system: string;
  /** Fields of the request. Those that are absent are the server's to choose. */
  sampling: Record<string, number>;
  messages: Message[];
}

export function newConversation(like?: Conversation): Conversation {
  return {
    version: VERSION,
    id: crypto.getRandomValues(new Uint32Array(2)).join("-"),
    updated: Date.now(),
    model: like?.model ?? "",
    system: like?.system ?? "",
    sampling: like?.sampling ?? {},
    messages: [],
  };
}

/** Nothing if it is damaged, or from a later version. */
export function parseConversation(text: string | null): Conversation | undefined {
  try {
    const found: Conversation = JSON.parse(text ?? "");
    const texts = [
      found.id,
      found.system,
      ...found.messages.flatMap(({ content, images = [] }) => [content, ...images]),
    ];
    const sound = found.sampling instanceof Object && texts.every((one) => typeof one === "string");
    return found.version === VERSION && sound ? found : undefined;
  } catch {
    return undefined;
  }
}

export function titleOf({ messages }: Conversation): string {
  if (!messages[0]?.content && messages[0]?.images?.length) return "An image";
  return [...(messages[0]?.content.slice(0, 200).trim().split("\n")[0] ?? "")].slice(0, 80).join("");
}

function contentOf({ content, images = [] }: Message): string | object[] {
  if (images.length === 0) return content;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return content ? [...parts, { type: "text", text: content }] : parts;
}

export function requestOf({ model, system, sampling, messages }: Conversation): object {
  const turns = messages.map((one) => ({ role: one.role, content: contentOf(one), reasoning: one.reasoning }));
  return { ...sampling, model, messages: system.trim() ? [{ role: "system", content: system }, ...turns] : turns };
}
