import { useEffect, useRef } from "preact/hooks";
import { hasKey, setKey } from "./api";
import { type Conversation, titleOf } from "./chat/conversation";
import { store } from "./chat/store";
import { Icon, IconButton, Logo } from "./icons";
import * as storage from "./storage";

const THEME_ENTRY = "nibble:theme";
document.documentElement.dataset.theme = storage.read(THEME_ENTRY) ?? "";

/** Choosing what the system prefers goes back to following it. */
function switchTheme(): void {
  const { dataset } = document.documentElement;
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (dataset.theme || preferred) === "dark" ? "light" : "dark";
  dataset.theme = next === preferred ? "" : next;
  storage.write(THEME_ENTRY, dataset.theme || null);
}

interface SidebarProps {
  conversations: Conversation[];
  hash: string;
  /** On a narrow screen it is a drawer. */
  open: boolean;
  onClose: () => void;
  onLock: () => void;
}

export function Sidebar({ conversations, hash, open, onClose, onLock }: SidebarProps) {
  const nav = useRef<HTMLElement>(null);
  useEffect(() => {
    if (open) nav.current?.querySelector("a")?.focus();
  }, [open]);
  const link = (href: string) => ({ href, onClick: onClose, "aria-current": href === hash && ("page" as const) });
  const remove = (conversation: Conversation) => {
    if (confirm(`Delete "${titleOf(conversation)}"?`)) store.remove(conversation.id);
  };
  const lock = () => {
    setKey("");
    onLock();
  };
  return (
    <>
      {open && <button type="button" class="scrim" aria-label="Close the menu" onClick={onClose} />}
      <nav ref={nav} class={open ? "sidebar open" : "sidebar"} onKeyDown={({ key }) => key === "Escape" && onClose()}>
        <div class="brand">
          <Logo /> nibble
          <IconButton icon="theme" label="Switch between light and dark" onClick={switchTheme} />
          {hasKey() && <IconButton icon="lock" label="Forget the API key" onClick={lock} />}
        </div>
        <a {...link("#chat")}>
          <Icon name="plus" /> New chat
        </a>
        <a {...link("#status")}>
          <Icon name="pulse" /> Status
        </a>
        {conversations.length > 0 && <h2>Kept in this browser</h2>}
        <ul>
          {conversations.map((conversation) => (
            <li key={conversation.id}>
              <a {...link(`#chat/${conversation.id}`)}>{titleOf(conversation)}</a>
              <IconButton icon="trash" label={`Delete ${titleOf(conversation)}`} onClick={() => remove(conversation)} />
            </li>
          ))}
        </ul>
      </nav>
    </>
  );
}
