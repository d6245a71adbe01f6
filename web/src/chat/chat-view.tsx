import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { type Model, messageOf, type Plan } from "../api";
import { countOf, formatCount } from "../format";
import { IconButton, Logo } from "../icons";
import type { Conversation, Message } from "./conversation";
import { ImagePicker, Images, readImage, useGivenFiles } from "./images";
import { Answer, Question } from "./messages";
import { store } from "./store";
import { TextBox } from "./text-box";

const FOLLOWING_PIXELS = 40;

function whyNoChat({ task }: Plan): string {
  if (task === "embed") return "This model makes embeddings, so it cannot chat. Send texts to /v1/embeddings.";
  if (task === "score") return "This model ranks documents, so it cannot chat. Send them to /rerank.";
  return "This model has no chat template. Start the server with --chat-template, or use /v1/completions.";
}

function Welcome({ plan }: { plan: Plan }) {
  const facts = [
    `${formatCount(plan.parameters)} parameters`,
    `${countOf(plan.memory.context, "token")} of context`,
    plan.images && "sees images",
  ];
  return (
    <div class="welcome">
      <Logo />
      <h2>{plan.chats ? "What shall we work on?" : "No model here can chat"}</h2>
      {!plan.chats && <p>{whyNoChat(plan)}</p>}
      <a href="#status">{facts.filter(Boolean).join(" · ")}</a>
    </div>
  );
}

/** Keeps the end of a growing list in view, unless the reader has scrolled up from it. */
function useFollowing(restartKey: string) {
  const ref = useRef<HTMLDivElement>(null);
  const last = useRef({ restartKey: "", end: 0 });
  useLayoutEffect(() => {
    const list = ref.current;
    if (!list) return;
    const end = list.scrollHeight - list.clientHeight;
    const follows = list.scrollTop > last.current.end - FOLLOWING_PIXELS && end !== last.current.end;
    if (follows || last.current.restartKey !== restartKey) list.scrollTop = end;
    last.current = { restartKey, end };
  });
  return ref;
}

/** Wherever the focus is, but for where Escape closes something. */
function useEscape(onEscape: () => void) {
  useLayoutEffect(() => {
    const listen = ({ key, isComposing, target }: KeyboardEvent) => {
      const closes = target instanceof Element && target.closest("dialog, .editor, .sidebar.open");
      if (key === "Escape" && !isComposing && !closes) onEscape();
    };
    addEventListener("keydown", listen, true);
    return () => removeEventListener("keydown", listen, true);
  }, [onEscape]);
}

interface ChatViewProps {
  conversation: Conversation;
  model: Model;
  onSend: (text: string, images: string[]) => void;
}

// Outside the component, so that a look at the status loses nothing that was typed.
let unsent = { text: "", images: [] as string[] };

export function ChatView({ conversation, model, onSend }: ChatViewProps) {
  const { id, messages } = conversation;
  const { streaming, unsaved, failure } = store.stateOf(id);
  const [text, setText] = useState(unsent.text);
  const [images, setImages] = useState(unsent.images);
  const [refusal, setRefusal] = useState<string>();
  unsent = { text, images };
  const list = useFollowing(`${id} ${conversation.updated}`);

  const canSend = !streaming && model.plan.chats && (text.trim() !== "" || images.length > 0);
  const send = () => {
    if (!canSend) return;
    onSend(text.trim(), images);
    setText("");
    setImages([]);
    setRefusal(undefined);
  };
  const attach = async (files: File[]) => {
    setRefusal(model.plan.images ? undefined : "This model takes no images.");
    for (const file of model.plan.images ? files : []) {
      await readImage(file).then(
        (url) => setImages((earlier) => [...earlier, url]),
        (error) => setRefusal(messageOf(error)),
      );
    }
  };
  useGivenFiles(attach);
  const stop = () => store.stop(id);
  useEscape(stop);
  const ask = (asked: Message[], fallback?: Message[]) =>
    store.answer({ ...conversation, model: model.id, messages: asked }, fallback);
  const unanswered = messages.at(-1)?.role === "user";
  const regenerate = () => ask(unanswered ? messages : messages.slice(0, -1), messages);

  const show = (message: Message, place: number) => {
    const key = `${id} ${place}`;
    const isLast = place === messages.length - 1;
    if (message.role === "user") {
      const edit = (edited: Message) => ask([...messages.slice(0, place), edited]);
      return <Question key={key} message={message} busy={streaming} onEdit={edit} />;
    }
    return (
      <Answer
        key={key}
        message={message}
        streaming={streaming && isLast}
        model={model.id}
        onRegenerate={isLast ? regenerate : undefined}
      />
    );
  };
  return (
    <>
      <div class="scroller" ref={list}>
        {messages.length === 0 ? (
          <Welcome plan={model.plan} />
        ) : (
          <div class="messages" role="log">
            {messages.map(show)}
            {streaming && unanswered && <p class="waiting pulse">Reading…</p>}
            {!streaming && (failure || unanswered) && (
              <div class={failure ? "notice error" : "notice"} role={failure ? "alert" : "status"}>
                <span>{failure ?? "This has no answer yet."}</span>
                <button type="button" onClick={regenerate}>
                  Try again
                </button>
              </div>
            )}
            {unsaved && (
              <p class="notice error" role="alert">
                The browser's storage is full or turned off, so this chat will be lost with the tab. Delete older chats
                to make room.
              </p>
            )}
          </div>
        )}
      </div>
      {refusal && (
        <p class="notice error refusal" role="alert">
          {refusal}
        </p>
      )}
      <fieldset class="composer">
        <Images urls={images} onChange={setImages} />
        {model.plan.images && <ImagePicker onPick={attach} />}
        <TextBox
          label="Message"
          value={text}
          focusKey={`${messages.length > 0 ? `${id} ${conversation.updated}` : "new"} ${images.length}`}
          onInput={setText}
          onEnter={send}
        />
        <IconButton
          class="primary"
          icon={streaming ? "stop" : "send"}
          label={streaming ? "Stop" : "Send"}
          disabled={!streaming && !canSend}
          onClick={streaming ? stop : send}
        />
      </fieldset>
    </>
  );
}
