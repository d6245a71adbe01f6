import DOMPurify from "dompurify";
import { Marked, type Token } from "marked";
import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { copyText } from "./clipboard";
import { highlight } from "./highlight";

function escapeHtml(text: string): string {
  return text.replace(/[&<>"']/g, (character) => `&#${character.charCodeAt(0)};`);
}

const marked = new Marked({
  breaks: true,
  // A model's HTML is text, but for the line break that a table's cell cannot have otherwise.
  tokenizer: { html: () => undefined, tag: () => undefined },
  extensions: [
    {
      name: "lineBreak",
      level: "inline",
      tokenizer: (source) => {
        const raw = /^<br ?\/?>/.exec(source)?.[0];
        return raw ? { type: "br", raw } : undefined;
      },
    },
    // Markdown would take LaTeX's backslashes and stars for its own.
    {
      name: "formula",
      level: "inline",
      start: (source) => source.indexOf("$$"),
      tokenizer: (source) => {
        const raw = /^(\\\[.{1,2000}?\\\]|\\\(.{1,2000}?\\\)|\$\$.{1,2000}?\$\$)/s.exec(source)?.[0];
        return raw ? { type: "codespan", raw, text: raw } : undefined;
      },
    },
  ],
  renderer: {
    // Loading an image would tell its host what the model put in the address.
    image: ({ href, text }) => `<a href="${escapeHtml(href)}">${escapeHtml(`image: ${text || href}`)}</a>`,
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
    code: ({ text, lang }) => {
      const language = lang?.split(/\s/)[0] ?? "";
      const caption = `<figcaption>${escapeHtml(language)}<button type="button">Copy</button></figcaption>`;
      return `<figure>${caption}<pre tabindex="0"><code>${highlight(text, language) ?? escapeHtml(text)}</code></pre></figure>`;
    },
  },
});

const TAGS = `a blockquote br button code del em figcaption figure h1 h2 h3 h4 h5 h6 hr li ol p pre span strong
  table tbody td th thead tr ul`.split(/\s+/);

function toFragment(block: Token): DocumentFragment {
  const fragment =
    DOMPurify.sanitize(marked.parser([block]), {
      ALLOWED_TAGS: TAGS,
      ALLOWED_ATTR: ["align", "class", "href", "start", "tabindex", "title", "type"],
      ADD_URI_SAFE_ATTR: ["align", "start", "tabindex", "type"],
      ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
      RETURN_DOM_FRAGMENT: true,
    }) ?? new DocumentFragment();
  for (const link of fragment.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
  for (const button of fragment.querySelectorAll("button")) {
    button.onclick = () => {
      copyText(button.closest("figure")?.querySelector("code")?.textContent ?? "");
      button.textContent = "Copied";
      setTimeout(() => button.replaceChildren("Copy"), 1500);
    };
  }
  return fragment;
}

function Block({ block }: { block: Token }) {
  const element = useRef<HTMLDivElement>(null);
  const shown = useRef("");
  // Only the block that is growing is drawn again, so a selection in the others stays.
  useLayoutEffect(() => {
    if (shown.current !== block.raw) element.current?.replaceChildren(toFragment(block));
    shown.current = block.raw;
  }, [block]);
  return <div ref={element} />;
}

// Nesting deep enough overflows the parser's stack.
function blocksOf(text: string): Token[] {
  try {
    return marked.lexer(text).filter(({ type }) => type !== "space" && type !== "def");
  } catch {
    return [{ type: "code", raw: text, text }];
  }
}

export function Markdown({ text }: { text: string }) {
  const blocks = useMemo(() => blocksOf(text), [text]);
  return (
    <div class="markdown">
      {blocks.map((block, place) => (
        // biome-ignore lint/suspicious/noArrayIndexKey: blocks are only ever added at the end
        <Block key={place} block={block} />
      ))}
    </div>
  );
}
