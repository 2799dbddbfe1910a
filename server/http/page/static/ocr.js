// Reads a document a page at a time, so that each shows as soon as it is read.

import { call } from "./api.js";
import { $, copy, h } from "./dom.js";
import { addRow, showPage } from "./ocr-page.js";
import { showOcr } from "./request.js";

const PAGES_AT_A_GO = 10;
const AT_ONCE = 2;

let model;
let open = null; // {name, file, count, rows, pages, running}

export function openOcr(card) {
  if (card.id !== model) close();
  model = card.id;
  showOcr(model, open?.name ?? "scan.pdf");
}

function close() {
  open?.running?.abort();
  open = null;
  for (const image of $("pages").querySelectorAll("figure > img")) URL.revokeObjectURL(image.src);
  $("pages").replaceChildren();
  $("ocr-error").textContent = "";
  $("ocr-bar").hidden = true;
}

function post(route, job, signal, fields = {}) {
  const body = new FormData();
  for (const [name, value] of Object.entries({ model, ...fields })) body.append(name, value);
  body.append("file", job.file, "document");
  return call(route, { method: "POST", body, signal });
}

function start(file) {
  if (!file) return;
  close();
  open = { name: file.name, file, count: 0, rows: [], pages: [], running: null };
  $("file-name").textContent = file.name;
  $("ocr-bar").hidden = false;
  showOcr(model, file.name);
  readMore(open);
}

async function readMore(job) {
  const controller = (job.running = new AbortController());
  const { signal } = controller;
  $("ocr-error").textContent = "";
  showProgress(job);
  try {
    if (!job.count) await count(job, signal);
    const waiting = [...Array(job.count).keys()]
      .filter((n) => !job.pages[n])
      .slice(0, PAGES_AT_A_GO);
    const work = async () => {
      while (waiting.length) await readPage(job, waiting.shift(), signal);
    };
    await Promise.all(Array.from({ length: AT_ONCE }, work));
  } catch (error) {
    if (!signal.aborted) $("ocr-error").textContent = error.message;
    controller.abort();
  }
  job.running = null;
  showProgress(job);
}

async function count(job, signal) {
  if ((await job.file.slice(0, 4).text()) === "PK\x03\x04") {
    // Otherwise the server would convert it again for each page.
    job.file = await (await post("v1/ocr/convert", job, signal)).blob();
  }
  job.count = Number((await post("v1/ocr/preview", job, signal)).headers.get("x-galley-pages"));
  showProgress(job);
}

async function readPage(job, index, signal) {
  signal.throwIfAborted();
  const row = (job.rows[index] ??= addRow(index));
  let page;
  row.text.ariaBusy = "true";
  try {
    if (!row.image.src) {
      const preview = await post("v1/ocr/preview", job, signal, { page: index });
      row.image.src = URL.createObjectURL(await preview.blob());
    }
    const fields = { pages: index, include_blocks: true, include_image_base64: true };
    [page] = (await (await post("v1/ocr", job, signal, fields)).json()).pages;
  } catch (error) {
    if (![400, 413].includes(error.status)) throw error;
    const findings = [{ status: "doubt", message: error.message }];
    page = { outcome: "error", markdown: "<!-- truncated: error -->", images: [], findings };
  } finally {
    row.text.ariaBusy = "false";
  }
  await showPage(row, page);
  job.pages[index] = page;
  showProgress(job);
}

function showProgress(job) {
  if (job !== open) return;
  const read = job.pages.filter(Boolean);
  const flagged = read.filter((page) => page.outcome !== "stop").length;
  const pages = `${read.length} of ${job.count} page${job.count > 1 ? "s" : ""} read`;
  $("progress").textContent = job.count ? pages + (flagged ? ` · ${flagged} flagged` : "") : "";
  $("progress").ariaBusy = String(!!job.running && !job.count);
  $("more").textContent = job.running ? "Stop" : job.count ? "Read on" : "Try again";
  $("more").hidden = !job.running && job.count > 0 && read.length === job.count;
  $("copy").disabled = $("download").disabled = !read.length;
}

/** A download has its figures inside it. Pages that were not read are said to be missing. */
function markdown(withFigures) {
  const pages = Array.from(open.pages, (page, index) => {
    let text = page?.markdown ?? "<!-- not read -->";
    for (const { id, image_base64: url } of (withFigures && page?.images) || []) {
      if (url) text = text.replace(`](${id})`, () => `](${url})`);
    }
    return `<!-- page ${index + 1} -->\n\n${text}\n`;
  });
  if (pages.length < open.count)
    pages.push(`<!-- not read: from page ${pages.length + 1} on -->\n`);
  return pages.join("\n");
}

$("document").onchange = ({ target }) => {
  start(target.files[0]);
  target.value = "";
};
$("ocr").ondragover = (event) => event.preventDefault();
$("ocr").ondrop = (event) => {
  event.preventDefault();
  start(event.dataTransfer.files[0]);
};
$("more").onclick = () => (open.running ? open.running.abort() : readMore(open));
$("copy").onclick = ({ target }) => copy(markdown(false), target);
$("download").onclick = () => {
  const href = URL.createObjectURL(new Blob([markdown(true)], { type: "text/markdown" }));
  h("a", { href, download: `${open.name}.md` }).click();
  URL.revokeObjectURL(href);
};
