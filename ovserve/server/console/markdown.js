// Shows code, emphasis, headings and bullets. Links, images and HTML stay as they were written.

import { html } from "./dom.js";

const FENCE = /^\s*(`{3,})([^`]*)$/;
const HEADING = /^#{1,6} +(.*)/;
const BULLET = /^( *)[-*] +(?=\S)/;
// Stars inside a word or between spaces are arithmetic.
const SPAN = /(`[^`\n]+`|(?<![\w*])\*\*[^*\s][^*\n]*\*\*|(?<![\w*])\*[^*\s][^*\n]*(?<!\s)\*(?!\w))/;

export class Markdown {
  element = html("div", { class: "content" });
  #shown = [];

  /** Blocks that have not changed keep their elements, and so their selection. */
  show(text) {
    const blocks = split(text);
    const same = (a, b) => a.kind === b?.kind && a.text === b.text;
    let kept = 0;
    while (kept < blocks.length && same(blocks[kept], this.#shown[kept])) kept++;
    for (const stale of [...this.element.children].slice(kept)) stale.remove();
    for (const block of blocks.slice(kept)) this.element.append(build(block));
    this.#shown = blocks;
  }
}

function split(text) {
  const blocks = [];
  let open = null;
  for (const line of text.split(/\r?\n/)) {
    const [, fence, language] = line.match(FENCE) ?? [];
    if (open?.kind === "code") {
      if (fence?.length >= open.fence.length && !language.trim()) open = null;
      else open.lines.push(line);
    } else if (fence) {
      blocks.push((open = { kind: "code", fence, lines: [] }));
    } else if (HEADING.test(line)) {
      blocks.push({ kind: "heading", lines: [line.match(HEADING)[1]] });
      open = null;
    } else if (line.trim()) {
      if (!open) blocks.push((open = { kind: "paragraph", lines: [] }));
      open.lines.push(line.replace(BULLET, "$1• "));
    } else {
      open = null;
    }
  }
  return blocks.map(({ kind, lines }) => ({ kind, text: lines.join("\n") }));
}

function build({ kind, text }) {
  if (kind === "code") return html("pre", {}, html("code", {}, text));
  const parts = text.split(SPAN).map((part, index) => (index % 2 ? span(part) : part));
  return html(kind === "heading" ? "h4" : "p", {}, parts);
}

function span(text) {
  if (text.startsWith("`")) return html("code", {}, text.slice(1, -1));
  if (text.startsWith("**")) return html("strong", {}, text.slice(2, -2));
  return html("em", {}, text.slice(1, -1));
}
