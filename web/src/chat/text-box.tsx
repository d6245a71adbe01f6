import { useLayoutEffect, useRef } from "preact/hooks";

interface TextBoxProps {
  label: string;
  value: string;
  /** It takes the focus when this changes. */
  focusKey: string;
  onInput: (value: string) => void;
  onEnter: () => void;
  onEscape?: () => void;
}

// On a touch screen, Enter is the only way to a new line, and the focus would raise a keyboard over the page.
const hasKeyboard = () => !matchMedia("(pointer: coarse)").matches;

/** A box that grows with its text. Enter sends, and Shift-Enter begins a line. */
export function TextBox({ label, value, focusKey, onInput, onEnter, onEscape }: TextBoxProps) {
  const box = useRef<HTMLTextAreaElement>(null);
  useLayoutEffect(() => {
    if (focusKey && hasKeyboard()) box.current?.focus();
  }, [focusKey]);
  useLayoutEffect(() => {
    if (!box.current) return;
    box.current.style.height = "";
    if (value) box.current.style.height = `${box.current.scrollHeight}px`;
  }, [value]);
  const onKeyDown = (event: KeyboardEvent) => {
    if (event.isComposing) return;
    if (event.key === "Escape") onEscape?.();
    if (event.key !== "Enter" || event.shiftKey || !hasKeyboard()) return;
    event.preventDefault();
    onEnter();
  };
  return (
    <textarea
      ref={box}
      rows={1}
      dir="auto"
      aria-label={label}
      placeholder={label}
      value={value}
      onInput={(event) => onInput(event.currentTarget.value)}
      onKeyDown={onKeyDown}
    />
  );
}
