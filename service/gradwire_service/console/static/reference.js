// The API reference, drawn from the server's own spec. Each operation can be sent from the page.

import { api, badge, byId, faint, html, reporting, send, table } from "./common.js";

const LONGEST_REPLY = 100_000;
const nameOf = (reference) => reference.split("/").at(-1);
const open = (id) => byId(id)?.setAttribute("open", "");

const prose = (text = "") => text.split("`").map((part, n) => (n % 2 ? html("code", {}, part) : part));

function typeOf(schema) {
  if (schema.$ref) {
    const name = nameOf(schema.$ref);
    return [html("a", { href: `#${name}`, click: () => open(name) }, name)];
  }
  if (schema.anyOf) return schema.anyOf.flatMap((one, n) => [n ? " or " : "", ...typeOf(one)]);
  if (schema.enum) return [schema.enum.join(" | ")];
  if (schema.items) return ["list of ", ...typeOf(schema.items)];
  if (typeof schema.additionalProperties === "object") return [...typeOf(schema.additionalProperties), " by name"];
  return [schema.type ?? "any"];
}

function fieldsOf({ properties, required = [] }) {
  const rows = Object.entries(properties).map(([name, field]) => [
    html("code", {}, name),
    typeOf(field),
    faint(required.includes(name) ? "required" : (JSON.stringify(field.default) ?? "")),
    prose(field.description),
  ]);
  return table(["Field", "Type", "Default", ""], rows);
}

async function shownReply(reply) {
  const status = `${reply.status} ${reply.statusText}\n`;
  if (reply.headers.get("content-type") !== "application/octet-stream") {
    return [status + (await reply.text()).slice(0, LONGEST_REPLY)];
  }
  return [status, html("a", { href: URL.createObjectURL(await reply.blob()), download: "" }, "Save the file")];
}

function form(method, path, operation, schemas) {
  const fields = (operation.parameters ?? [])
    .filter((one) => one.in !== "header")
    .map((one) => [one, html("input", { name: one.name, "aria-label": one.name, placeholder: one.required ? "required" : "" })]);
  const json = operation.requestBody?.content["application/json"];
  const body = json
    ? html("textarea", { rows: 5, spellcheck: "false", "aria-label": "Body" }, JSON.stringify(json.example ?? {}))
    : operation.requestBody && html("input", { type: "file", "aria-label": "Body" });
  const output = html("pre", { hidden: true });
  const submit = async () => {
    const query = new URLSearchParams();
    let target = path.slice(1);
    for (const [one, { value }] of fields) {
      if (one.required && !value) throw new Error(`Fill in ${one.name}.`);
      if (one.in === "path") target = target.replace(`{${one.name}}`, encodeURIComponent(value));
      else if (value) query.append(one.name, value);
    }
    return shownReply(await send(method, `${target}?${query}`, json ? body.value : body?.files[0]));
  };
  const click = async () => {
    output.replaceChildren(...(await submit().catch((error) => [error.message])));
    output.hidden = false;
  };
  const parameters = fields.map(([one, input]) => [html("code", {}, one.name), typeOf(one.schema), input, prose(one.description)]);
  return [
    fields.length > 0 && table(["Parameter", "Type", "Value", ""], parameters),
    json?.schema.$ref && fieldsOf(schemas[nameOf(json.schema.$ref)]),
    body,
    html("button", { class: "primary", click }, "Send"),
    output,
  ];
}

const entry = (id, summary, ...content) =>
  html("details", { id, class: "card" }, html("summary", {}, summary), html("div", { class: "stack" }, content));

function operationEntry({ method, path, operation }, schemas) {
  const replies = Object.entries(operation.responses).map(([status, { content = {} }]) =>
    html("div", {}, faint(status === "default" ? "An error " : `${status} `), Object.values(content).map((one) => typeOf(one.schema ?? {}))),
  );
  return entry(
    operation.operationId,
    [badge(method, method), html("code", {}, path), " ", faint(operation.operationId)],
    html("p", {}, prose(operation.description)),
    replies,
    form(method, path, operation, schemas),
  );
}

reporting(async () => {
  const { paths, components: { schemas } } = await api("GET", "openapi.json");
  const operations = Object.entries(paths).flatMap(([path, methods]) =>
    Object.entries(methods).map(([method, operation]) => ({ method: method.toUpperCase(), path, operation })),
  );
  for (const [tag, some] of Map.groupBy(operations, (one) => one.operation.tags[0])) {
    byId("reference").append(html("h2", {}, tag), ...some.map((one) => operationEntry(one, schemas)));
  }
  const types = Object.entries(schemas).map(([name, schema]) =>
    entry(name, html("code", {}, name), html("p", {}, prose(schema.description)), schema.properties ? fieldsOf(schema) : html("p", {}, typeOf(schema))),
  );
  byId("reference").append(html("h2", {}, "schemas"), ...types);
  open(location.hash.slice(1));
});
