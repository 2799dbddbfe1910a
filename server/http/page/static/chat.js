// A conversation, streamed. It lives in this tab only.

import { call, events } from "./api.js";
import { $, h } from "./dom.js";
import { rendered } from "./markdown.js";
import { showChat } from "./request.js";

const PICTURE = /^image\/(png|jpeg|webp|gif)$/;

let card;
let turns = []; // {role, text, files}
let files = [];
let running = null;

export function openChat(chosen) {
  if (chosen !== card) reset();
  card = chosen;
  describe(turns.length ? turns.slice(0, -1) : [{ role: "user", text: "Hello!", files: [] }]);
}

function reset() {
  running?.abort();
  turns = [];
  $("turns").replaceChildren();
  $("chat-error").textContent = "";
}

/** `encode` gives a file's base64, or for the request's text, what stands for it. */
function messages(sent, encode) {
  const part = (file) => {
    const url = `data:${file.type || "application/octet-stream"};base64,${encode(file)}`;
    return card.capabilities.vision && PICTURE.test(file.type)
      ? { type: "image_url", image_url: { url } }
      : { type: "file", file: { filename: file.name, file_data: url } };
  };
  return sent.map(({ role, text, files }) => ({
    role,
    content: files.length ? [...files.map(part), ...(text ? [{ type: "text", text }] : [])] : text,
  }));
}

function request(sent, encode) {
  const content = $("prediction").value;
  return {
    model: card.id,
    messages: messages(sent, encode),
    ...(content && { prediction: { type: "content", content } }),
  };
}

const describe = (sent) => showChat((encode) => request(sent, encode));

async function attach(chosen) {
  for (const file of chosen) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    await new Promise((resolve) => (reader.onloadend = resolve));
    if (reader.error) $("chat-error").textContent = `${file.name} cannot be read.`;
    else files.push({ name: file.name, type: file.type, base64: reader.result.split(",").pop() });
  }
  showFiles();
}

function showFiles() {
  const chip = (file) => {
    const onclick = () => {
      files = files.filter((other) => other !== file);
      showFiles();
    };
    const properties = {
      type: "button",
      className: "chip",
      ariaLabel: `Remove ${file.name}`,
      onclick,
    };
    return h("button", properties, `${file.name} ×`);
  };
  $("attached").replaceChildren(...files.map(chip));
}

function figures(usage, times, finish) {
  const { accepted_prediction_tokens: accepted, rejected_prediction_tokens: rejected } =
    usage.completion_tokens_details ?? {};
  const drafted = (accepted ?? 0) + (rejected ?? 0);
  // The first token is not in that time.
  const [count, seconds] = [usage.completion_tokens, (times.last - times.first) / 1000];
  return [
    `${count} tokens`,
    seconds > 0.05 && `${((count - 1) / seconds).toFixed(1)} tokens/s`,
    times.first && `first after ${((times.first - times.sent) / 1000).toFixed(2)} s`,
    drafted && `${accepted} of ${drafted} drafts accepted`,
    finish === "length" && "cut at the length limit",
  ]
    .filter(Boolean)
    .join(" · ");
}

/** Writes into `view` as the reply comes. */
async function stream(sent, view, signal) {
  const options = { stream: true, stream_options: { include_usage: true } };
  const body = JSON.stringify({ ...request(sent, (file) => file.base64), ...options });
  const times = { sent: performance.now() };
  let finish;
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  for await (const {
    choices: [choice],
    usage,
  } of events(response)) {
    const { content, reasoning } = choice?.delta ?? {};
    const following = innerHeight + scrollY > document.body.scrollHeight - 80;
    if (content || reasoning) times.first ??= performance.now();
    if (choice) times.last = performance.now();
    if (reasoning) {
      view.thought.append(reasoning);
      view.fold.hidden = false;
    }
    if (content) view.answer.append(content);
    finish = choice?.finish_reason ?? finish;
    if (usage) view.figures.textContent = figures(usage, times, finish);
    if (following) scrollTo(0, document.body.scrollHeight);
  }
}

async function ask() {
  const turn = { role: "user", text: $("prompt").value.trim(), files };
  if (!turn.text && !files.length) return;
  const history = turns;
  const chips = files.map(({ name }) => h("span", { className: "chip" }, name));
  const question = h("div", { className: "question plain" }, ...chips, turn.text);
  const thought = h("div", { className: "plain quiet" });
  const view = {
    thought,
    fold: h("details", { hidden: true }, h("summary", {}, "Thought"), thought),
    answer: h("div", { className: "plain" }),
    figures: h("p", { className: "figures quiet" }),
  };
  const reply = h(
    "div",
    { className: "reply", ariaBusy: "true" },
    view.fold,
    view.answer,
    view.figures,
  );
  $("turns").append(question, reply);
  $("prompt").value = $("chat-error").textContent = "";
  files = [];
  showFiles();
  describe([...history, turn]);
  scrollTo(0, document.body.scrollHeight);

  running = new AbortController();
  $("send").textContent = "Stop";
  try {
    await stream([...history, turn], view, running.signal);
  } catch (error) {
    view.figures.textContent = "Stopped";
    if (error.name !== "AbortError") $("chat-error").textContent = error.message;
    if (history === turns && !view.answer.textContent && !thought.textContent) {
      // Nothing came, so the message goes back to be changed or sent again.
      question.remove();
      reply.remove();
      $("prompt").value = [turn.text, $("prompt").value].filter(Boolean).join("\n");
      files = [...turn.files, ...files];
      return showFiles();
    }
  } finally {
    running = null;
    $("send").textContent = "Send";
  }
  const text = view.answer.textContent;
  history.push(turn, { role: "assistant", text, files: [] });
  view.answer.replaceWith(await rendered(text));
  reply.ariaBusy = "false";
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else ask();
};
$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) ask();
};
$("attach").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};
$("new-chat").onclick = () => {
  reset();
  $("prompt").focus();
};
$("chat").ondragover = (event) => event.preventDefault();
$("chat").ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach([...event.dataTransfer.files]);
};
