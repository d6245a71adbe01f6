import { useState } from "preact/hooks";
import { countOf, formatNumber, formatSeconds } from "../format";
import { IconButton } from "../icons";
import { copyText } from "./clipboard";
import type { Message } from "./conversation";
import { Images } from "./images";
import { Markdown } from "./markdown";
import { TextBox } from "./text-box";

function CopyButton({ text }: { text: string }) {
  const [copied, setCopied] = useState(false);
  const copy = () => {
    copyText(text);
    setCopied(true);
    setTimeout(() => setCopied(false), 1500);
  };
  return <IconButton icon={copied ? "check" : "copy"} label="Copy the message" onClick={copy} />;
}

export function Question({
  message,
  busy,
  onEdit,
}: {
  message: Message;
  busy: boolean;
  onEdit: (edited: Message) => void;
}) {
  const [edited, setEdited] = useState<Message>();
  const cancel = () => setEdited(undefined);
  if (edited === undefined) {
    return (
      <article class="question" aria-label="You">
        <Images urls={message.images} />
        {message.content && <p dir="auto">{message.content}</p>}
        <footer>
          <CopyButton text={message.content} />
          <IconButton icon="edit" label="Edit" disabled={busy} onClick={() => setEdited(message)} />
        </footer>
      </article>
    );
  }
  const canSend = !busy && (edited.content.trim() !== "" || Boolean(edited.images?.length));
  const submit = () => {
    if (!canSend) return;
    onEdit(edited);
    cancel();
  };
  return (
    <article class="editor">
      <Images urls={edited.images} onChange={(images) => setEdited({ ...edited, images })} />
      <TextBox
        label="Edited message"
        value={edited.content}
        focusKey={`editor ${edited.images?.length}`}
        onInput={(content) => setEdited({ ...edited, content })}
        onEnter={submit}
        onEscape={cancel}
      />
      <footer>
        <span>Sending it replaces all that follows.</span>
        <button type="button" onClick={cancel}>
          Cancel
        </button>
        <button type="button" class="primary" disabled={!canSend} onClick={submit}>
          Send again
        </button>
      </footer>
    </article>
  );
}

function figuresOf({ tokens, tokensPerSecond, firstTokenSeconds, finishReason }: Message, streaming: boolean): string {
  return [
    tokensPerSecond && `${formatNumber(tokensPerSecond)} tokens/s`,
    tokens && countOf(tokens, "token"),
    firstTokenSeconds && `first in ${formatSeconds(firstTokenSeconds)}`,
    finishReason === "length" && "cut short by the token limit or the context",
    !finishReason && !streaming && "stopped",
  ]
    .filter(Boolean)
    .join(" · ");
}

interface AnswerProps {
  message: Message;
  streaming: boolean;
  /** The model that is chosen now. An answer from another says so. */
  model: string;
  onRegenerate?: () => void;
}

export function Answer({ message, streaming, model, onRegenerate }: AnswerProps) {
  const thinking = streaming && !message.content;
  return (
    <article class="answer" aria-label="Assistant" aria-busy={streaming}>
      {message.reasoning && (
        <details class="reasoning">
          <summary class={thinking ? "pulse" : ""}>{thinking ? "Reasoning…" : "Reasoning"}</summary>
          <Markdown text={message.reasoning} />
        </details>
      )}
      <Markdown text={message.content} />
      <footer>
        <CopyButton text={message.content} />
        {onRegenerate && <IconButton icon="again" label="Regenerate" disabled={streaming} onClick={onRegenerate} />}
        <span class="figures">
          {message.model !== model && `${message.model} · `}
          {figuresOf(message, streaming)}
        </span>
      </footer>
    </article>
  );
}
