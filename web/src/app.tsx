import { useEffect, useState } from "preact/hooks";
import type { Model } from "./api";
import { ChatView } from "./chat/chat-view";
import { type Conversation, newConversation } from "./chat/conversation";
import { Settings } from "./chat/settings";
import { store, useConversations } from "./chat/store";
import { IconButton } from "./icons";
import { ModelPicker } from "./model-picker";
import { Sidebar } from "./sidebar";
import { useHistory } from "./status/metrics";
import { StatusView } from "./status/status-view";

function useHash(): string {
  const [hash, setHash] = useState(location.hash);
  useEffect(() => {
    const follow = () => setHash(location.hash);
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  return hash;
}

export function App({ models, onReconnect }: { models: Model[]; onReconnect: () => void }) {
  const hash = useHash();
  const conversations = useConversations();
  const history = useHistory(onReconnect);
  // It is stored with its first message.
  const [draft, setDraft] = useState(() => newConversation(conversations[0]));
  const [watched, setWatched] = useState<string>();
  const [panel, setPanel] = useState<"sidebar" | "settings">();

  const stored = conversations.find(({ id }) => hash === `#chat/${id}`);
  const conversation = stored ?? draft;
  const onStatus = hash === "#status";
  const chatting = models.filter(({ plan }) => plan.chats);
  const chatModel = chatting.find(({ id }) => id === conversation.model) ?? chatting[0];
  // An adapter has no status apart from its base's.
  const bases = models.filter(({ base }) => !base);
  const statusModel = bases.find(({ id }) => id === (watched ?? chatModel?.base ?? chatModel?.id));
  const model = (onStatus ? statusModel : chatModel) ?? models[0];
  if (!model) return null;

  const change = (changes: Partial<Conversation>) => {
    if (stored) store.change(stored.id, changes);
    setDraft(newConversation({ ...conversation, ...changes }));
  };
  const send = (text: string, images: string[]) => {
    store.send({ ...conversation, model: model.id }, text, images);
    setDraft(newConversation(conversation));
    location.hash = `chat/${conversation.id}`;
  };
  return (
    <div class="app">
      <Sidebar
        conversations={conversations}
        hash={onStatus || stored ? hash : "#chat"}
        open={panel === "sidebar"}
        onClose={() => setPanel(undefined)}
        onLock={onReconnect}
      />
      <main inert={panel === "sidebar"}>
        <header class="bar">
          <IconButton class="narrow-only" icon="menu" label="Menu" onClick={() => setPanel("sidebar")} />
          <ModelPicker
            models={onStatus ? bases : models}
            chosen={model}
            forChat={!onStatus}
            onChoose={(id) => (onStatus ? setWatched(id) : change({ model: id }))}
          />
          {!onStatus && <IconButton icon="sliders" label="Settings" onClick={() => setPanel("settings")} />}
        </header>
        {onStatus ? (
          <StatusView model={model} history={history} />
        ) : (
          <ChatView conversation={conversation} model={model} onSend={send} />
        )}
      </main>
      {panel === "settings" && (
        <Settings conversation={conversation} plan={model.plan} onChange={change} onClose={() => setPanel(undefined)} />
      )}
    </div>
  );
}
