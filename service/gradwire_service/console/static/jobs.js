// The newest background jobs, each with its progress and its loss curve.

import { api, badge, byId, faint, html, listed, reporting, short, svg } from "./common.js";

const MOST_JOBS = 24;
const MOST_POINTS = 400;
const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [380, 170, 52, 8, 148];
const SERIES = { loss: "loss", validation_loss: "validation" };
let cards = new Map();

function curve(history) {
  const stride = Math.ceil(history.length / MOST_POINTS);
  const epochs = history.filter((_, n) => n % stride === 0 || n === history.length - 1);
  const pointsOf = (name) => epochs.filter((one) => typeof one[name] === "number");
  const values = Object.keys(SERIES).flatMap((name) => pointsOf(name).map((one) => one[name]));
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const x = (epoch) => LEFT + ((WIDTH - LEFT - 2) * (epoch - 1)) / Math.max(history.length - 1, 1);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low || 1);
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const rules = [low, (low + high) / 2, high].map((value) => [
    svg("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    label(short(value, 3), LEFT - 6, y(value) + 4, "end"),
  ]);
  const lines = Object.keys(SERIES).map((name) => {
    const points = pointsOf(name).map((one) => `${x(one.epoch)},${y(one[name])}`);
    // The first point is doubled, so that a single epoch shows as a dot.
    return svg("polyline", { class: name, points: [...points.slice(0, 1), ...points].join(" ") });
  });
  return svg(
    "svg",
    { class: "curve", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": "Loss by epoch" },
    rules,
    lines,
    label("1", LEFT, HEIGHT - 4, "start"),
    label(`epoch ${history.length}`, WIDTH, HEIGHT - 4, "end"),
  );
}

/** The heading is kept while a job runs, so that its button does not vanish under a click. */
function heading(job) {
  const click = () => reporting(() => api("DELETE", `v1/jobs/${job.job}`));
  const isActive = ["queued", "running"].includes(job.state);
  return html(
    "div",
    { class: "row" },
    html("h2", { title: job.job }, job.model),
    html("div", {}, badge(job.state, job.state), isActive && html("button", { click }, "Cancel")),
  );
}

function progress(job) {
  const last = job.history.at(-1) ?? {};
  const legend = Object.entries(SERIES).filter(([name]) => name in last);
  const steps = `${job.steps.toLocaleString()} of ${job.total_steps.toLocaleString()} steps`;
  return html(
    "div",
    { class: "stack" },
    html("progress", { value: job.progress }),
    faint(steps, job.version && `, stored as version ${job.version}`),
    job.history.length > 0 && curve(job.history),
    html("div", { class: "row" }, legend.map(([name, text]) => html("span", { class: name }, `${text} ${short(last[name])}`))),
    job.error && html("p", { class: "problem" }, job.error.detail),
  );
}

async function updated(summary) {
  const card = cards.get(summary.job) ?? { node: html("section", { class: "card" }, html("div"), html("div")) };
  if (card.state !== summary.state || card.steps !== summary.steps) {
    const job = await api("GET", `v1/jobs/${summary.job}`);
    if (card.state !== job.state) card.node.firstChild.replaceWith(heading(job));
    card.node.lastChild.replaceWith(progress(job));
    Object.assign(card, { state: job.state, steps: job.steps });
  }
  return [summary.job, card];
}

export async function showJobs() {
  const [jobs] = await listed("v1/jobs", "jobs", MOST_JOBS);
  cards = new Map(await Promise.all(jobs.map(updated)));
  const [view, nodes] = [byId("jobs"), [...cards.values()].map((card) => card.node)];
  if (!nodes.length) view.replaceChildren(faint("No jobs yet. Start one with gradwire train."));
  else if (nodes.some((node, n) => node !== view.children[n])) view.replaceChildren(...nodes);
}
