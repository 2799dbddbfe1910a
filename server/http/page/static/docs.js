// The OpenAPI document as a list of routes, each with its fields and a form to try it.

import { send, whenReady } from "./api.js";
import { $, h } from "./dom.js";

const MAX_SHOWN = 100_000;
const EXAMPLES = {
  messages: [{ role: "user", content: "Hello!" }],
  prompt: "Once upon a time",
  input: "Hello!",
  query: "Where is it?",
  documents: ["It is here.", "It rains."],
};

const api = await whenReady("openapi.json");
const resolved = (schema) =>
  schema.$ref ? (api.components.schemas[schema.$ref.split("/").pop()] ?? {}) : schema;
const choices = (schema) => schema.anyOf ?? schema.oneOf;

function typeOf(given, depth = 0) {
  const schema = resolved(given);
  if (depth > 3) return "…";
  if ("const" in schema || schema.enum)
    return (schema.enum ?? [schema.const]).map((v) => JSON.stringify(v)).join(" | ");
  if (schema.items) return `list of ${typeOf(schema.items, depth + 1)}`;
  if (!choices(schema))
    return schema.format === "binary" ? "file" : [schema.type ?? "any"].flat().join(" | ");
  const types = choices(schema).filter((each) => each.type !== "null" && !each.not);
  return [...new Set(types.map((each) => typeOf(each, depth + 1)))].join(" | ");
}

/** The objects that a value may be, or be a list of. */
function objectsOf(given, depth = 0) {
  const schema = resolved(given);
  if (schema.properties) return [schema];
  const inner = depth < 4 ? (choices(schema) ?? [schema.items ?? []].flat()) : [];
  return [...new Set(inner.flatMap((each) => objectsOf(each, depth + 1)))];
}

/** Filled when it is opened, since schemas are large and refer to themselves. */
function folded(summary, fill, properties = {}) {
  const details = h("details", properties, h("summary", {}, ...summary));
  details.addEventListener("toggle", () => details.append(...fill().filter(Boolean)), {
    once: true,
  });
  return details;
}

function table({ properties, required = [] }) {
  const row = ([name, field]) => {
    const objects = objectsOf(field);
    const inner = objects.map((object) =>
      folded([object.title ?? "fields"], () => [table(object)]),
    );
    const usual = field.default == null ? "" : ` Default: ${JSON.stringify(field.default)}.`;
    return h(
      "div",
      { className: "field" },
      h("code", {}, name),
      h(
        "span",
        { className: "quiet" },
        ` ${typeOf(field)}${required.includes(name) ? ", required" : ""}`,
      ),
      h("div", {}, (field.description ?? "") + usual),
      ...inner,
    );
  };
  return h("div", {}, ...Object.entries(properties).map(row));
}

function tryIt(method, path, content) {
  const [fields] = objectsOf(content["application/json"]?.schema ?? {});
  const example = Object.entries(EXAMPLES).find(([name]) => name in (fields?.properties ?? {}));
  const address = h("input", {
    value: path,
    ariaLabel: "Path",
    pattern: "/[^\\/\\\\].*",
    required: true,
  });
  const value = JSON.stringify(Object.fromEntries(example ? [example] : []));
  const text = method === "POST" && h("textarea", { value, rows: 3, ariaLabel: "Fields, as JSON" });
  const file = content["multipart/form-data"] && h("input", { type: "file", ariaLabel: "File" });
  const output = h("pre", { hidden: true, tabIndex: 0, role: "status" });
  const answer = async () => {
    let body = text ? text.value : undefined;
    if (file?.files[0]) {
      body = new FormData();
      for (const [name, each] of Object.entries(JSON.parse(text.value))) body.append(name, each);
      body.append("file", file.files[0]);
    }
    const response = await send(`.${address.value}`, { method, body });
    const type = response.headers.get("content-type") ?? "";
    let reply = /^image|pdf/.test(type)
      ? `${(await response.blob()).size} bytes of ${type}`
      : await response.text();
    if (type === "application/json") reply = JSON.stringify(JSON.parse(reply), null, 2);
    return `${response.status}\n${reply.slice(0, MAX_SHOWN)}${reply.length > MAX_SHOWN ? "…" : ""}`;
  };
  const onsubmit = async (event) => {
    event.preventDefault();
    Object.assign(output, { hidden: false, textContent: "…" });
    output.textContent = await answer().catch((error) => error.message);
  };
  const bar = h(
    "div",
    { className: "bar" },
    address,
    h("button", { className: "primary" }, "Send"),
  );
  return h("form", { className: "try", onsubmit }, text, file, bar, output);
}

function route(method, path, operation) {
  const content = operation.requestBody?.content ?? {};
  const parameters = (operation.parameters ?? []).map((each) => [
    each.name,
    { ...each.schema, description: `In the ${each.in}.` },
  ]);
  const section = (name, schema) =>
    objectsOf(schema ?? {}).flatMap((object) => [h("h3", {}, name), table(object)]);
  const summary = [
    h("b", {}, method),
    h("code", {}, path),
    h("span", { className: "quiet" }, operation.summary),
  ];
  const fill = () => [
    operation.description && h("p", {}, operation.description),
    tryIt(method, path, content),
    ...section(
      "Parameters",
      parameters.length ? { properties: Object.fromEntries(parameters) } : {},
    ),
    ...Object.entries(content).flatMap(([type, { schema }]) => section(`Body: ${type}`, schema)),
    ...section("Reply", operation.responses[200]?.content?.["application/json"]?.schema),
  ];
  return folded(summary, fill, { className: "route card" });
}

const groups = new Map();
for (const [path, operations] of Object.entries(api.paths).sort(([a], [b]) => a.localeCompare(b))) {
  for (const [method, operation] of Object.entries(operations)) {
    const tag = operation.tags?.[0] ?? "Other";
    groups.set(tag, [...(groups.get(tag) ?? []), route(method.toUpperCase(), path, operation)]);
  }
}
// The group with chat comes first.
const first = api.paths["/v1/chat/completions"]?.post.tags[0];
for (const [tag, routes] of [...groups].sort(([a], [b]) => (b === first) - (a === first))) {
  $("routes").append(h("h2", {}, tag), ...routes);
}
