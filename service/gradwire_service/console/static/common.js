// What every view uses. Strings reach the page only as text nodes and attribute values.

export const byId = (id) => document.getElementById(id);

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children.flat(2).filter((child) => child != null && child !== false));
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const faint = (...text) => html("span", { class: "faint" }, text);
export const badge = (text, kind = "") => html("span", { class: `badge ${kind}` }, text);

export const table = (titles, rows) =>
  html(
    "table",
    {},
    html("tr", {}, titles.map((title) => html("th", {}, title))),
    rows.map((row) => html("tr", {}, row.map((cell) => html("td", {}, cell)))),
  );

/** A number in a few characters. NaN and the infinities come as strings. */
export function short(value, digits = 4) {
  const number = Number(value);
  if (!Number.isFinite(number)) return String(number).replace("Infinity", "∞");
  const size = Math.abs(number);
  if (size && (size < 1e-3 || size >= 1e6)) return number.toExponential(digits - 2);
  return String(Number.isInteger(number) ? number : Number(number.toPrecision(digits)));
}

export const keyField = byId("key");
keyField.value = sessionStorage.getItem("key") ?? "";
keyField.addEventListener("input", () => sessionStorage.setItem("key", keyField.value));

/** Paths are relative, so that the console also works below a proxy's prefix. */
export function send(method, path, body) {
  const key = keyField.value.trim();
  return fetch(path, { method, body, headers: key ? { Authorization: `Bearer ${key}` } : {} });
}

export async function api(method, path, body) {
  const reply = await send(method, path, body);
  if (reply.status === 401) throw new Error("This server needs a valid API key. Enter it above.");
  const content = await reply.json();
  if (!reply.ok) throw new Error(content.detail);
  return content;
}

/** Give the first `most` items of a paged list, and whether there are more. */
export async function listed(path, field, most) {
  const items = [];
  let after = "";
  do {
    const page = await api("GET", `${path}?limit=${Math.min(most - items.length, 1000)}${after}`);
    items.push(...page[field]);
    after = page.next == null ? "" : `&after=${encodeURIComponent(page.next)}`;
  } while (after && items.length < most);
  return [items, Boolean(after)];
}

/** Run `work`, and show its failure at the top of the page. */
export async function reporting(work) {
  const problem = byId("problem");
  try {
    await work();
    problem.hidden = true;
  } catch (error) {
    problem.textContent = error.message;
    problem.hidden = false;
  }
}
