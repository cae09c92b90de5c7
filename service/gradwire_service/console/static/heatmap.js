// Draws a tensor: blue below zero, orange above, and grey where it is not finite.

import { faint, html, short } from "./common.js";

const MOST_LABELLED = { rows: 16, columns: 8 };
const MOST_PIXELS = 1024; // Along a side. A larger tensor is sampled.
const [BELOW, ABOVE, NOT_FINITE] = [[76, 110, 245], [240, 124, 48], [128, 128, 128]];

function colour(value, largest) {
  if (!Number.isFinite(value)) return [...NOT_FINITE, 0.5];
  return [...(value < 0 ? BELOW : value > 0 ? ABOVE : NOT_FINITE), 0.08 + 0.72 * Math.abs(value / largest)];
}

function labelled(values, columns, largest) {
  const cells = values.map((value) => {
    const cell = html("span", { title: String(value) }, short(value, 3));
    cell.style.background = `rgba(${colour(value, largest)})`;
    return cell;
  });
  const grid = html("div", { class: "cells" }, cells);
  grid.style.gridTemplateColumns = `repeat(${columns}, 66px)`;
  return grid;
}

function painted(values, rows, columns, largest) {
  const [height, width] = [rows, columns].map((size) => Math.min(size, MOST_PIXELS));
  const place = (y, x) => [Math.floor(y * rows), Math.floor(x * columns)];
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    const [row, column] = place((Math.floor(pixel / width) + 0.5) / height, ((pixel % width) + 0.5) / width);
    const [red, green, blue, alpha] = colour(values[row * columns + column], largest);
    image.data.set([red, green, blue, alpha * 255], pixel * 4);
  }
  const canvas = html("canvas", { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  const zoom = Math.min(28, 260 / height, 520 / width);
  canvas.style.width = `${Math.max(width * zoom, 28)}px`;
  canvas.style.height = `${Math.max(height * zoom, 28)}px`;
  canvas.addEventListener("mousemove", ({ offsetX, offsetY }) => {
    const [row, column] = place(offsetY / canvas.clientHeight, offsetX / canvas.clientWidth);
    canvas.title = `[${row}, ${column}] ${values[row * columns + column]}`;
  });
  return html("div", {}, canvas, faint(`Full colour is ±${short(largest, 3)}.`));
}

/** The last axis runs across, with complex parts side by side, and the others run down. */
export function heatmap(name, { dtype, shape, data }) {
  const values = data.map(Number);
  const columns = (shape.at(-1) ?? 1) * (dtype.startsWith("complex") ? 2 : 1);
  const rows = values.length / columns;
  const largest = values.reduce((most, x) => (Number.isFinite(x) ? Math.max(most, Math.abs(x)) : most), 0) || 1;
  const isSmall = !values.length || (rows <= MOST_LABELLED.rows && columns <= MOST_LABELLED.columns);
  return html(
    "figure",
    {},
    html("figcaption", {}, html("code", {}, name), " ", faint(`${dtype} [${shape.join(", ")}]`)),
    isSmall ? labelled(values, columns, largest) : painted(values, rows, columns, largest),
  );
}
