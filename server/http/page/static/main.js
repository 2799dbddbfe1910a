// Chooses the model and the view.

import { call, whenReady } from "./api.js";
import { openChat } from "./chat.js";
import { $, h } from "./dom.js";
import { openOcr } from "./ocr.js";
import { showRequest } from "./request.js";

function showView() {
  const views = [...document.querySelectorAll("[data-view]")];
  const shown = views.find((view) => `#${view.dataset.view}` === location.hash) ?? views[0];
  for (const view of views) view.hidden = view !== shown;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.hash === `#${shown.dataset.view}` ? "page" : null;
  }
}

async function showRecipe(model) {
  $("values").replaceChildren();
  const { recipe, values } = await (
    await call(`v1/recipe?model=${encodeURIComponent(model)}`)
  ).json();
  if (model !== $("model").value) return;
  $("recipe-name").textContent = recipe;
  const rows = values.map(({ key, value, origin, source }) => {
    const text = typeof value === "string" ? value : JSON.stringify(value);
    const from = h("span", {}, origin, source && h("small", {}, source));
    return h(
      "tr",
      {},
      ...[h("code", {}, key), h("code", {}, text), from].map((cell) => h("td", {}, cell)),
    );
  });
  $("values").replaceChildren(...rows);
}

function choose(card) {
  const { ocr, completion_chat: chat } = card.capabilities;
  const kind = ocr ? "ocr" : chat ? "chat" : "other";
  for (const each of ["ocr", "chat", "other"]) $(each).hidden = each !== kind;
  $("notice").textContent = "";
  showRequest(null);
  if (kind === "ocr") openOcr(card);
  if (kind === "chat") openChat(card);
  showRecipe(card.id).catch((error) => ($("notice").textContent = error.message));
}

addEventListener("hashchange", showView);
showView();

const cards = (await whenReady("v1/models")).data;
$("model").append(...cards.map(({ id }) => h("option", { value: id }, id)));
$("model").hidden = cards.length < 2;
$("only-model").textContent = cards.length < 2 ? cards[0].id : "";
$("model").onchange = () => choose(cards[$("model").selectedIndex]);
// An OCR model takes chat requests too, but cannot converse.
const chats = ({ capabilities }) => capabilities.completion_chat && !capabilities.ocr;
$("model").selectedIndex = Math.max(cards.findIndex(chats), 0);
$("model").onchange();
