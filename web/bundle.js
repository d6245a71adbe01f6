// Bundles the folder that it is given into page.html, and writes that as web_page.cpp. It runs in the build folder.
import { createHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { buildSync } from "esbuild";

const source = resolve(process.argv[2] ?? "src");

/** @param {string} entry @returns {string} */
function bundle(entry) {
  const { outputFiles } = buildSync({
    entryPoints: [join(source, entry)],
    nodePaths: [resolve("node_modules")],
    bundle: true,
    minify: true,
    write: false,
    target: ["chrome123", "firefox121", "safari17.5"],
  });
  return outputFiles.map((file) => file.text).join("");
}

/** @param {string} text @returns {string} */
function digest(text) {
  return `'sha256-${createHash("sha256").update(text).digest("base64")}'`;
}

// Inside a script, HTML gives "<!--" a meaning of its own.
const script = bundle("main.tsx").replaceAll("<!--", "\\x3C!--");
const style = bundle("styles/page.css");
// Whatever gets past the sanitizer can neither run nor reach another host.
const policy = [
  "default-src 'none'",
  `script-src ${digest(script)}`,
  `style-src ${digest(style)}`,
  "connect-src 'self'",
  "img-src data:",
  "base-uri 'none'",
  "form-action 'none'",
].join("; ");
const icon = `data:image/svg+xml;base64,${readFileSync(join(source, "icon.svg"), "base64")}`;

/** @type {Record<string, string>} */
const parts = { policy, icon, style: `<style>${style}</style>`, script: `<script>${script}</script>` };
const page = readFileSync(join(source, "index.html"), "utf8").replace(
  /\{\{(\w+)\}\}|<!-- (\w+) -->/g,
  (whole, inAttribute, inComment) => parts[inAttribute ?? inComment] ?? whole,
);
writeFileSync("page.html", page);
writeFileSync(
  "web_page.cpp",
  `#include "server/web_page.h"\n\nstd::string_view nibble::web_page_html() { return R"nibble_page(${page})nibble_page"; }\n`,
);
