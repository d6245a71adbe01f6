import { useRef } from "preact/hooks";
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

export function Images({ urls = [], onRemove }: { urls?: string[]; onRemove?: (place: number) => void }) {
  if (urls.length === 0) return null;
  return (
    <ul class="images">
      {urls.map((url, place) => (
        // biome-ignore lint/suspicious/noArrayIndexKey: one image may be there twice, and an item has no state
        <li key={place}>
          <img src={url} alt={`Attachment ${place + 1}`} />
          {onRemove && <IconButton icon="close" label={`Remove image ${place + 1}`} onClick={() => onRemove(place)} />}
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
