// One page of a document: the picture with its boxes, beside the Markdown.

import { $, h } from "./dom.js";
import { rendered } from "./markdown.js";

const FLAGS = {
  doubt: "In doubt",
  repetition: "The model looped",
  length: "The model ran out of tokens",
  error: "Could not be read",
};

export function addRow(index) {
  const title = h("h2", {}, `Page ${index + 1}`);
  const image = h("img", { alt: `Page ${index + 1} of the document` });
  const [figure, text] = [h("figure", {}, image), h("div", { className: "text" })];
  $("pages").append(h("article", { className: "card" }, title, figure, text));
  return { title, image, figure, text };
}

export async function showPage(row, page) {
  const found = (status) => page.findings.filter((each) => each.status === status);
  const list = (status) =>
    h("ul", {}, ...[...new Set(found(status).map((f) => f.message))].map((m) => h("li", {}, m)));
  const flag = FLAGS[page.outcome];
  const cause = page.markdown.match(/<!-- truncated: error: (.*) -->$/)?.[1];
  if (flag) row.title.append(h("span", { className: "badge" }, flag));
  const figures = new Map(page.images.map((image) => [image.id, image.image_base64]));
  row.text.append(
    flag && (cause || found("doubt").length)
      ? h("div", { className: "flag" }, cause, list("doubt"))
      : "",
    found("mended").length
      ? h("details", {}, h("summary", {}, `${found("mended").length} mended`), list("mended"))
      : "",
    page.markdown
      ? await rendered(page.markdown, figures)
      : h("p", { className: "quiet" }, "A blank page."),
    h("pre", { className: "source" }, page.markdown),
  );
  if (!page.dimensions) return;
  (page.blocks ?? []).forEach((block, n) =>
    addBox(row, page, block, block.type, `${n + 1} ${block.type}`),
  );
  for (const each of [...found("mended"), ...found("doubt")])
    addBox(row, page, each, each.status, each.message);
}

function addBox(row, { dimensions: { width, height } }, at, kind, title) {
  const inset = [
    at.top_left_y / height,
    1 - at.bottom_right_x / width,
    1 - at.bottom_right_y / height,
    at.top_left_x / width,
  ];
  if (!inset.some(Boolean)) return; // What has no box of its own has the whole page's.
  const box = row.figure.appendChild(h("div", { className: "box", title }));
  box.dataset.kind = kind;
  box.style.inset = inset.map((share) => `${100 * share}%`).join(" ");
}
