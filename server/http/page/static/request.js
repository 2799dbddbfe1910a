// The request as curl and as Python. The key is never written out.

import { key } from "./api.js";
import { $, copy, h } from "./dom.js";

const BASE = new URL("v1", location.href).href;
// Stands for a file's contents. Being random, it is in no message.
const MARK = crypto.getRandomValues(new Uint32Array(3)).join("");

const shell = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const python = JSON.stringify;
const curl = (route, ...options) =>
  [
    `curl ${shell(BASE + route)}`,
    ...(key() ? ['-H "Authorization: Bearer $GALLEY_API_KEY"'] : []),
    ...options,
  ].join(" \\\n  ");

export function showRequest(snippets) {
  const block = ([name, code]) => {
    const button = h("button", { onclick: () => copy(code, button) }, "Copy");
    const bar = h("div", { className: "bar" }, h("h2", { className: "grow" }, name), button);
    return h("div", {}, bar, h("pre", { tabIndex: 0 }, code));
  };
  const none = h(
    "p",
    {},
    "This model's routes are in ",
    h("a", { href: "docs" }, "the API's docs"),
    ".",
  );
  $("snippets").replaceChildren(...(snippets ? Object.entries(snippets).map(block) : [none]));
}

export function showChat(build) {
  const names = [];
  const request = build((file) => `${MARK}:${names.push(file.name) - 1}`);
  const files = new RegExp(`${MARK}:(\\d+)"`, "g");
  // In a here-document, since a file would not fit in an argument.
  const body = JSON.stringify(request, null, 2)
    .replace(/[\\$`]/g, "\\$&")
    .replace(files, (_, n) => `$(base64 < ${shell(names[n])} | tr -d '\\n')"`);
  const listed = JSON.stringify(request, null, 4).replace(
    files,
    (_, n) => `" + encoded(${python(names[n])})`,
  );
  showRequest({
    curl: curl(
      "/chat/completions",
      "-H 'Content-Type: application/json'",
      `-d @- <<JSON\n${body}\nJSON`,
    ),
    Python: [
      names.length && "import base64, pathlib",
      key() && "import os",
      "from openai import OpenAI\n",
      names.length &&
        "def encoded(name):\n    return base64.b64encode(pathlib.Path(name).read_bytes()).decode()\n",
      `client = OpenAI(base_url=${python(BASE)}, api_key=${key() ? 'os.environ["GALLEY_API_KEY"]' : '"unused"'})`,
      `request = ${listed}`,
      "reply = client.chat.completions.create(**request)",
      "print(reply.choices[0].message.content)",
    ]
      .filter(Boolean)
      .join("\n"),
  });
}

export function showOcr(model, name) {
  // Unquoted, curl would end the name at a comma or a semicolon.
  const path = /[,;"]/.test(name) ? `"${name.replace(/["\\]/g, "\\$&")}"` : name;
  showRequest({
    curl: curl("/ocr", `--form-string ${shell(`model=${model}`)}`, `-F ${shell(`file=@${path}`)}`),
    Python: [
      key() && "import os",
      "import httpx\n",
      "reply = httpx.post(",
      `    ${python(`${BASE}/ocr`)},`,
      key() && '    headers={"Authorization": "Bearer " + os.environ["GALLEY_API_KEY"]},',
      `    data={"model": ${python(model)}},`,
      `    files={"file": open(${python(name)}, "rb")},`,
      "    timeout=None,",
      ")",
      'for page in reply.raise_for_status().json()["pages"]:',
      '    print(page["markdown"])',
    ]
      .filter(Boolean)
      .join("\n"),
  });
}
