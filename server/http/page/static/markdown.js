// Builds the tree that the server makes of Markdown.

import { call } from "./api.js";
import { h } from "./dom.js";

const MATH = "http://www.w3.org/1998/Math/MathML";

/** `figures` are an OCR page's, by name. What cannot be rendered is shown as it was written. */
export async function rendered(text, figures) {
  const build = (node) => {
    if (typeof node === "string") return node;
    const [tag, attributes, children] = node;
    if (tag === "img") {
      const src = figures?.get(attributes.src);
      return src ? h("img", { src, alt: "A figure of the page" }) : (attributes.alt ?? "");
    }
    const element = tag.startsWith("m") ? document.createElementNS(MATH, tag) : h(tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    if (tag === "a") Object.assign(element, { target: "_blank", rel: "noreferrer" });
    element.append(...children.map(build));
    return element;
  };
  try {
    const response = await call(`page/markdown?html=${!!figures}`, { method: "POST", body: text });
    return h("div", { className: "markdown" }, ...(await response.json()).map(build));
  } catch {
    return h("div", { className: "plain" }, text);
  }
}
