// A program and its inputs in; outputs and gradients out, with the matching curl line.

import { api, byId, html, keyField } from "./common.js";
import { heatmap } from "./heatmap.js";

const EXAMPLES = {
  "A dense layer": {
    program: 'h = dense(x, w, b, activation="tanh")\nerror = square(h - 0.5)',
    inputs: {
      x: [[1, 2, -1, 0.5], [0, -1, 2, 1], [-2, 0.5, 1, -1]],
      w: [[0.2, -0.4, 0.1, 0.6], [0.5, 0.3, -0.6, 0], [-0.3, 0.1, 0.4, -0.2], [0.1, 0.7, 0, -0.5]],
      b: [0.1, 0, -0.1, 0.2],
    },
    wrt: ["x", "w", "b"],
  },
  "Attention": {
    program: "weights = softmax(q @ transpose(k) / sqrt(2))\nout = weights @ v",
    inputs: { q: [[1, 0], [0, 2], [1, 1]], k: [[1, 0], [0, 1], [-1, 1]], v: [[1, 2], [-3, 0], [0, 1]] },
    wrt: ["q", "k", "v"],
  },
  "A Hessian": {
    program: "f = lambda x: sum(100 * square(x[1:] - square(x[:-1])) + square(1 - x[:-1]))\nh = hessian(f)(x)",
    inputs: { x: [-1.2, 1, 0.5, -0.5, 0.8, 1.1] },
    wrt: [],
  },
  "Waves": {
    program: "t = cast(arange(64), 'float32') / 8 - 4\nz = sin(k[0] * t[:, None]) * cos(k[1] * t * t)",
    inputs: { k: [2, 0.5] },
    wrt: ["k"],
  },
};
const [program, inputs, example, results] = ["program", "inputs", "example", "results"].map(byId);
let chosen = new Set();
let latest = 0;

function inputNames() {
  try {
    return Object.keys(JSON.parse(inputs.value));
  } catch {
    return []; // The server will say what is wrong.
  }
}

/** The inputs go as typed, since JavaScript would round a large integer. */
function body() {
  const wrt = JSON.stringify(inputNames().filter((name) => chosen.has(name)));
  const tensors = inputs.value.replace(/\s*\n\s*/g, " ").trim() || "{}";
  return `{"program": ${JSON.stringify(program.value)}, "inputs": ${tensors}, "wrt": ${wrt}}`;
}

function showCurl() {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = keyField.value ? ' -H "Authorization: Bearer $GRADWIRE_API_KEY"' : "";
  const url = new URL("v1/compute", location.href).href;
  byId("curl").textContent = `curl ${quoted(url)}${key} -d ${quoted(body())}`;
}

function showChoices() {
  const box = (name) => {
    const change = ({ target }) => {
      chosen[target.checked ? "add" : "delete"](name);
      showPlayground();
    };
    return html("label", {}, html("input", { type: "checkbox", checked: chosen.has(name), change }), name);
  };
  byId("wrt").replaceChildren(...inputNames().map(box));
  showCurl();
}

function group(title, tensors) {
  const maps = Object.entries(tensors).map(([name, tensor]) => heatmap(name, tensor));
  return maps.length ? [html("h3", {}, title), html("div", { class: "maps" }, maps)] : [];
}

export async function showPlayground() {
  const mine = ++latest;
  showCurl();
  const shown = await api("POST", "v1/compute", body()).then(
    (reply) => [...group("Outputs", reply.outputs), ...group("Gradients of the outputs' sum", reply.gradients)],
    (error) => [html("p", { class: "problem" }, error.message)],
  );
  if (mine === latest) results.replaceChildren(...shown);
}

function loadExample() {
  const one = EXAMPLES[example.value];
  const lines = Object.entries(one.inputs).map(([name, x]) => {
    const start = `  "${name}": `;
    const text = JSON.stringify(x).replaceAll(",", ", ");
    return start + text.replaceAll("], ", `],\n ${" ".repeat(start.length)}`);
  });
  [program.value, inputs.value, chosen] = [one.program, `{\n${lines.join(",\n")}\n}`, new Set(one.wrt)];
  showChoices();
}

example.append(...Object.keys(EXAMPLES).map((name) => html("option", {}, name)));
example.addEventListener("change", () => {
  loadExample();
  showPlayground();
});
program.addEventListener("input", showCurl);
inputs.addEventListener("input", showChoices);
byId("run").addEventListener("click", showPlayground);
byId("playground").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) showPlayground();
});
loadExample();
