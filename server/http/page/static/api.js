// Calls to the server. Paths are relative, so the page also works behind a proxy's prefix.

import { $, h } from "./dom.js";

let asking = null;

export const key = () => sessionStorage.getItem("galley-key");

/** Any reply but a 401, for which it asks for the key and tries again. */
export async function send(path, options = {}) {
  for (;;) {
    const sent = key();
    // A header takes bytes, one for each character.
    const bytes = String.fromCharCode(...new TextEncoder().encode(sent));
    const headers = { ...options.headers, ...(sent && { Authorization: `Bearer ${bytes}` }) };
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw error.name === "AbortError" ? error : new Error("The server does not answer.");
    });
    if (response.status !== 401) return response;
    if (key() === sent) await (asking ??= askForKey(sent).finally(() => (asking = null)));
  }
}

/** Throws the server's own message. */
export async function call(path, options) {
  const response = await send(path, options);
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = body?.error?.message ?? `The server answered ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

/** JSON that the server has once its model has loaded. */
export async function whenReady(path) {
  for (;;) {
    try {
      const found = await (await call(path)).json();
      $("notice").textContent = "";
      return found;
    } catch (error) {
      $("notice").textContent = error.message;
      if (error.status < 500) throw error;
      await new Promise((resolve) => setTimeout(resolve, 2000));
    }
  }
}

/** The JSON of each server-sent event. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply's end.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function askForKey(wrong) {
  const field = h("input", { type: "password", required: true, autocomplete: "off" });
  const form = h(
    "form",
    { method: "dialog" },
    h("h2", {}, wrong ? "That key is wrong" : "This server needs a key"),
    h("label", {}, "API key", field),
    h("p", { className: "quiet" }, "It is kept in this tab until you close it."),
    h("button", { className: "primary" }, "Continue"),
  );
  const dialog = document.body.appendChild(h("dialog", { ariaLabel: "API key" }, form));
  dialog.showModal();
  return new Promise((resolve, reject) => {
    dialog.onclose = () => {
      dialog.remove();
      const message = "This server needs an API key. Load the page again to enter it.";
      if (!dialog.returnValue) return reject(Object.assign(new Error(message), { status: 401 }));
      resolve(sessionStorage.setItem("galley-key", field.value.trim()));
    };
    form.querySelector("button").value = "entered";
  });
}
