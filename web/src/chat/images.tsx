import { useEffect, useRef } from "preact/hooks";
import { IconButton } from "../icons";

// More than most towers take, and small enough for about ten to fit the browser's storage.
const MAX_PIXELS = 1280 * 1280;
const QUALITY = 0.9;

/** Upright, over white, and as a JPEG in a data: URL. */
export async function readImage(file: File): Promise<string> {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${file.name} is not an image that this browser can read.`);
  });
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(bitmap.width * scale));
  canvas.height = Math.max(1, Math.round(bitmap.height * scale));
  const context = canvas.getContext("2d");
  if (!context) throw new Error("This browser cannot draw images.");
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, canvas.width, canvas.height);
  return canvas.toDataURL("image/jpeg", QUALITY);
}

/** Those pasted or dropped anywhere on the page. The browser would leave the page for a file that missed its target. */
export function useGivenFiles(onFiles: (files: File[]) => void): void {
  const latest = useRef(onFiles);
  latest.current = onFiles;
  useEffect(() => {
    const take = (event: Event, data: DataTransfer | null) => {
      // A spreadsheet copies a picture of its cells beside their text, and the text is what is meant.
      if (!data?.files.length || (event.type === "paste" && data.types.includes("text/rtf"))) return;
      event.preventDefault();
      latest.current([...data.files]);
    };
    const listening = new AbortController();
    const { signal } = listening;
    document.addEventListener("paste", (event) => take(event, event.clipboardData), { signal });
    document.addEventListener("drop", (event) => take(event, event.dataTransfer), { signal });
    document.addEventListener(
      "dragover",
      (event) => event.dataTransfer?.types.includes("Files") && event.preventDefault(),
      { signal },
    );
    return () => listening.abort();
  }, []);
}

export function Images({ urls = [], onChange }: { urls?: string[]; onChange?: (urls: string[]) => void }) {
  if (urls.length === 0) return null;
  return (
    <ul class="images">
      {urls.map((url, place) => (
        // biome-ignore lint/suspicious/noArrayIndexKey: one image may be there twice, and an item has no state
        <li key={place}>
          <img src={url} alt={`Attachment ${place + 1}`} />
          {onChange && (
            <IconButton
              icon="close"
              label={`Remove image ${place + 1}`}
              onClick={() => onChange(urls.filter((_, other) => other !== place))}
            />
          )}
        </li>
      ))}
    </ul>
  );
}

export function ImagePicker({ onPick }: { onPick: (files: File[]) => void }) {
  const input = useRef<HTMLInputElement>(null);
  const pick = ({ currentTarget }: { currentTarget: HTMLInputElement }) => {
    onPick([...(currentTarget.files ?? [])]);
    currentTarget.value = "";
  };
  return (
    <>
      <input ref={input} type="file" accept="image/*" multiple hidden onChange={pick} />
      <IconButton icon="image" label="Add images" onClick={() => input.current?.click()} />
    </>
  );
}
