import { useEffect, useRef, useState } from "preact/hooks";
import { setKey } from "./api";
import { Logo } from "./icons";

export function KeyForm({ refused, onKey }: { refused: boolean; onKey: () => void }) {
  const input = useRef<HTMLInputElement>(null);
  const [remember, setRemember] = useState(false);
  useEffect(() => input.current?.focus(), []);
  const submit = (event: Event) => {
    event.preventDefault();
    setKey(input.current?.value.trim() ?? "", remember);
    onKey();
  };
  return (
    <main class="gate">
      <form onSubmit={submit}>
        <Logo />
        <h1>This server needs a key</h1>
        <p>Whoever started it set one with --api-key, --api-key-file or VLLM_API_KEY.</p>
        <label>
          API key
          <input ref={input} type="password" autocomplete="current-password" required />
        </label>
        <label class="choice">
          <input type="checkbox" checked={remember} onChange={() => setRemember(!remember)} />
          Remember it in this browser
        </label>
        {refused && (
          <p class="error" role="alert">
            The server does not accept that key. Check it and try again.
          </p>
        )}
        <button type="submit" class="primary">
          Continue
        </button>
      </form>
    </main>
  );
}

export function Unreachable({ message, onRetry }: { message: string; onRetry: () => void }) {
  return (
    <main class="gate">
      <div>
        <Logo />
        <h1>No answer from nibble</h1>
        <p role="alert">{message}</p>
        <button type="button" class="primary" onClick={onRetry}>
          Try again
        </button>
      </div>
    </main>
  );
}
