// The stored models, with each one's versions and a button that makes a version serve.

import { api, badge, byId, faint, html, listed, reporting, short, table } from "./common.js";

const PAGE = 50;
let latest = 0;

function scores(training) {
  if (!training) return "";
  const prefix = "validation_loss" in training ? "validation_" : "";
  const all = { loss: training[`${prefix}loss`], ...training[`${prefix}metrics`] };
  const each = Object.entries(all).map(([name, value]) => `${name} ${short(value, 3)}`);
  return [each.join(", "), prefix && faint(" on validation")];
}

const signatures = (tensors) =>
  Object.entries(tensors)
    .map(([name, { dtype, shape }]) => `${name}: ${dtype} [${shape.join(", ")}]`)
    .join(", ");

async function details(name, most) {
  const path = `v1/models/${encodeURIComponent(name)}`;
  const [model, [versions, hasMore]] = await Promise.all([
    api("GET", path),
    listed(`${path}/versions`, "versions", most),
  ]);
  const serving = model.aliases.default;
  const button = (text, work) => html("button", { click: () => reporting(work) }, text);
  const serve = async (version) => {
    await api("PUT", `${path}/aliases/default`, JSON.stringify({ version }));
    await showModels(name, most);
  };
  const rows = versions.map(({ version, aliases, origin, parent, training, created_at }) => [
    version,
    aliases.map((alias) => badge(alias, alias === "default" ? "succeeded" : "")),
    [origin, parent && faint(` from ${parent}`)],
    scores(training),
    faint(new Date(created_at).toLocaleString([], { dateStyle: "medium", timeStyle: "short" })),
    version !== serving && button(version < serving ? "Roll back" : "Promote", () => serve(version)),
  ]);
  return [
    html("h2", {}, name),
    faint(`${signatures(model.inputs)} → ${signatures(model.outputs)}`),
    html("pre", {}, model.program),
    table(["Version", "Aliases", "Origin", "Scores", "Stored", ""], rows),
    ...(hasMore ? [button("Show older versions", () => showModels(name, most + PAGE))] : []),
  ];
}

export async function showModels(asked, most = PAGE) {
  const mine = ++latest;
  const [models] = await listed("v1/models", "models", Infinity);
  const name = (models.find((one) => one.name === asked) ?? models[0])?.name;
  const shown = name ? await details(name, most) : [faint("No models yet. Store one with gradwire push.")];
  if (mine !== latest) return;
  const choices = models.map((one) =>
    html(
      "a",
      { class: "choice", href: `#models/${encodeURIComponent(one.name)}`, "aria-current": one.name === name },
      one.name,
      faint(one.aliases.default ? `v${one.aliases.default}` : ""),
    ),
  );
  byId("model-list").replaceChildren(...choices);
  byId("model").replaceChildren(...shown);
}
