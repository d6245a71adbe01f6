import { streamChat } from "../api";
import { type Conversation, type Message, requestOf } from "./conversation";

/** Gives the assistant's next message again each time that it grows. */
export async function* growingReply(conversation: Conversation, signal: AbortSignal): AsyncGenerator<Message> {
  const reply: Message = { role: "assistant", content: "", model: conversation.model };
  const sent = performance.now();
  let first: { time: number; tokens: number } | undefined;
  for await (const chunks of streamChat(requestOf(conversation), signal)) {
    const before = reply.tokens;
    for (const { choices, usage } of chunks) {
      const choice = choices?.[0];
      reply.content += choice?.delta.content ?? "";
      if (choice?.delta.reasoning) reply.reasoning = (reply.reasoning ?? "") + choice.delta.reasoning;
      reply.finishReason = choice?.finish_reason ?? reply.finishReason;
      reply.tokens = usage?.completion_tokens ?? reply.tokens;
    }
    if (reply.tokens && reply.tokens !== before) {
      const now = performance.now();
      first ??= { time: now, tokens: reply.tokens };
      reply.firstTokenSeconds = (first.time - sent) / 1000;
      // The rate is of decoding alone, unless all that there is came at once.
      const since = now > first.time ? first : { time: sent, tokens: 0 };
      reply.tokensPerSecond = (1000 * (reply.tokens - since.tokens)) / (now - since.time);
    }
    yield { ...reply };
  }
}
