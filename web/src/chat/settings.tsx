import { useLayoutEffect, useRef } from "preact/hooks";
import type { Plan } from "../api";
import { IconButton } from "../icons";
import type { Conversation } from "./conversation";

interface Field {
  name: string;
  label: string;
  min: number;
  max?: number;
  whole?: boolean;
  /** What it is if neither the user nor the model sets it. */
  unset?: string;
}

const FIELDS: Field[] = [
  { name: "temperature", label: "Temperature", min: 0, max: 100 },
  { name: "max_tokens", label: "Most tokens", min: 1, whole: true, unset: "no limit" },
  { name: "top_p", label: "Top p", min: 0.000001, max: 1 },
  { name: "top_k", label: "Top k", min: 0, whole: true },
  { name: "min_p", label: "Min p", min: 0, max: 1 },
  { name: "seed", label: "Seed", min: 0, whole: true, unset: "random" },
  { name: "presence_penalty", label: "Presence penalty", min: -2, max: 2 },
  { name: "frequency_penalty", label: "Frequency penalty", min: -2, max: 2 },
  { name: "repetition_penalty", label: "Repetition penalty", min: 0.01, max: 100 },
];

interface SettingsProps {
  conversation: Conversation;
  plan: Plan;
  onChange: (changes: Partial<Conversation>) => void;
  onClose: () => void;
}

export function Settings({ conversation, plan, onChange, onClose }: SettingsProps) {
  const dialog = useRef<HTMLDialogElement>(null);
  const form = useRef<HTMLFormElement>(null);
  // The boxes keep their own text, as "0." is not yet the number that it will be.
  const initial = useRef(conversation.sampling).current;
  useLayoutEffect(() => dialog.current?.showModal(), []);

  const boxes = () => [...(form.current?.querySelectorAll("input") ?? [])];
  const readSampling = () => {
    const given = boxes().filter((box) => box.value !== "" && box.validity.valid);
    onChange({ sampling: Object.fromEntries(given.map((box) => [box.name, box.valueAsNumber])) });
  };
  const reset = () => {
    for (const box of boxes()) box.value = "";
    readSampling();
  };
  const closeIfValid = (event?: Event) => {
    event?.preventDefault();
    if (form.current?.reportValidity()) dialog.current?.close();
  };
  return (
    <dialog ref={dialog} class="settings" aria-label="Settings" onCancel={closeIfValid} onClose={onClose}>
      <form ref={form} onSubmit={closeIfValid}>
        <header>
          <h2>Settings of this chat</h2>
          <IconButton icon="close" label="Close" onClick={closeIfValid} />
        </header>
        <label>
          System prompt
          <textarea
            rows={5}
            dir="auto"
            placeholder="How the model should behave"
            value={conversation.system}
            onInput={(event) => onChange({ system: event.currentTarget.value })}
          />
        </label>
        <div class="fields">
          {FIELDS.map(({ name, label, min, max, whole, unset }) => (
            <label key={name}>
              {label}
              <input
                type="number"
                name={name}
                min={min}
                max={max}
                step={whole ? 1 : "any"}
                placeholder={String(plan.sampling[name] ?? unset)}
                defaultValue={String(initial[name] ?? "")}
                onInput={readSampling}
              />
            </label>
          ))}
        </div>
        <p>An empty box takes the model's own value, which it shows in grey.</p>
        <footer>
          <button type="button" onClick={reset}>
            Reset sampling
          </button>
          <button type="submit" class="primary">
            Done
          </button>
        </footer>
      </form>
    </dialog>
  );
}
