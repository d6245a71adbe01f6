/** The clipboard's own API is missing from a page that came by plain HTTP from another machine. */
export function copyText(text: string): void {
  const fill = (event: ClipboardEvent) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  if (isSecureContext) return void navigator.clipboard.writeText(text);
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}
