import { useEffect, useState } from "preact/hooks";
import { messageOf } from "../api";
import * as storage from "../storage";
import { type Conversation, type Message, parseConversation } from "./conversation";
import { growingReply } from "./reply";

// An entry for each conversation, so that tabs do not write over one another's.
const PREFIX = "nibble:chat:";

/** The conversations, and the replies that are streaming into them whether or not they are on screen. */
class Store {
  private readonly conversations = new Map<string, Conversation>();
  private readonly streams = new Map<string, AbortController>();
  private readonly unsaved = new Set<string>();
  private readonly failures = new Map<string, string>();
  readonly listeners = new Set<() => void>();

  constructor() {
    for (const key of storage.keys()) this.load(key);
    addEventListener("storage", ({ key }) => key && this.load(key));
    addEventListener("pagehide", () => {
      for (const id of this.streams.keys()) this.save(id);
    });
  }

  all(): Conversation[] {
    return [...this.conversations.values()].sort((a, b) => b.updated - a.updated);
  }

  stateOf(id: string): { streaming: boolean; unsaved: boolean; failure?: string } {
    return { streaming: this.streams.has(id), unsaved: this.unsaved.has(id), failure: this.failures.get(id) };
  }

  change(id: string, changes: Partial<Conversation>): void {
    this.update(id, changes);
    this.save(id);
    this.notify();
  }

  remove(id: string): void {
    this.stop(id);
    this.conversations.delete(id);
    this.unsaved.delete(id);
    storage.write(PREFIX + id, null);
    for (const waiting of this.unsaved) this.save(waiting);
    this.notify();
  }

  send(conversation: Conversation, text: string, images: string[]): void {
    // Templates need the roles to alternate, so this joins a question that was never answered.
    const last = conversation.messages.at(-1);
    const unanswered = last?.role === "user";
    const question: Message = unanswered
      ? { role: "user", content: `${last.content}\n\n${text}`.trim(), images: [...(last.images ?? []), ...images] }
      : { role: "user", content: text, images };
    this.answer({
      ...conversation,
      messages: [...conversation.messages.slice(0, unanswered ? -1 : undefined), question],
    });
  }

  /** Streams a reply to the last message. If not a word comes, the messages become `fallback`. */
  async answer(conversation: Conversation, fallback = conversation.messages): Promise<void> {
    const { id, messages } = conversation;
    if (this.streams.has(id)) return;
    const controller = new AbortController();
    this.streams.set(id, controller);
    this.failures.delete(id);
    this.conversations.set(id, conversation);
    this.update(id, { updated: Date.now(), messages: fallback });
    this.save(id);
    this.update(id, { messages });
    this.notify();
    let frame = 0;
    let answered = false;
    try {
      for await (const reply of growingReply(conversation, controller.signal)) {
        answered = Boolean(reply.content || reply.reasoning || reply.finishReason);
        if (answered) this.update(id, { messages: [...messages, reply] });
        // A GPU gives tokens faster than a screen shows them.
        cancelAnimationFrame(frame);
        frame = requestAnimationFrame(() => this.notify());
      }
    } catch (error) {
      if (!controller.signal.aborted) this.failures.set(id, messageOf(error));
    }
    this.streams.delete(id);
    this.change(id, answered ? {} : { messages: fallback });
  }

  stop(id: string): void {
    this.streams.get(id)?.abort();
  }

  private load(key: string): void {
    const id = key.slice(PREFIX.length);
    if (!key.startsWith(PREFIX) || this.streams.has(id)) return;
    const found = parseConversation(storage.read(key));
    if (found) this.conversations.set(id, found);
    else this.conversations.delete(id);
    this.notify();
  }

  private update(id: string, changes: Partial<Conversation>): void {
    const conversation = this.conversations.get(id);
    if (conversation) this.conversations.set(id, { ...conversation, ...changes });
  }

  private save(id: string): void {
    const conversation = this.conversations.get(id);
    if (!conversation || storage.write(PREFIX + id, JSON.stringify(conversation))) this.unsaved.delete(id);
    else this.unsaved.add(id);
  }

  private notify(): void {
    for (const listener of this.listeners) listener();
  }
}

export const store = new Store();

/** The latest first. The component renders again whenever the store changes. */
export function useConversations(): Conversation[] {
  const [, setRevision] = useState(0);
  useEffect(() => {
    const listener = () => setRevision((revision) => revision + 1);
    store.listeners.add(listener);
    return () => void store.listeners.delete(listener);
  }, []);
  return store.all();
}
