"use strict";
// Users' text enters the page through text nodes only, never as markup.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const F16_MAX = 65504;
const LEFT = 52, TOP = 14;
// The decades that the colours span. They are fixed, so that a healthy model looks it.
const SCALES = { own: [-4, 0], accumulated: [-4, 0], excess: [Math.log10(0.5), Math.log10(4)] };

function make(tag, attributes, ...children) {
  const drawn = ["svg", "path", "text"].includes(tag);
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}
const path = (kind, d) => make("path", { class: kind, d });
const label = (x, y, text, anchor = "end") => make("text", { x, y, "text-anchor": anchor }, text);
const hint = (...parts) => make("p", { class: "hint" }, ...parts);
const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell)));
const table = (head, rows) => make("table", {}, row("th", head), ...rows.map((cells) => row("td", cells)));
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const exceeds = (a, b) => a > b || (Number.isNaN(b) && !Number.isNaN(a));
const worstOf = (items, size) => items.reduce((best, item) => (exceeds(size(item), size(best)) ? item : best));

function figure(value, digits = 2) {
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "not measured" : "not finite";
  return value && (value < 1e-3 || value >= 1e6) ? value.toExponential(digits - 1) : `${+value.toPrecision(digits)}`;
}

function pickToken(button) {
  const step = button.dataset.step, choice = data.choices[step];
  const alike = [...document.querySelectorAll(`button[data-step="${step}"]:not(.unmeasured)`)];
  const measured = alike.includes(button);
  for (const one of document.querySelectorAll(".picked")) one.classList.remove("picked");
  for (const one of measured ? alike : [button]) one.classList.add("picked");
  if (!measured) {
    const why = "Not measured: at this step the two sides were not fed the same tokens, or have no logits to compare.";
    $("token").replaceChildren(make("h2", {}, `step ${step}`), hint(why));
    return;
  }
  const [kl, ...tops] = choice;
  const cells = (one) => (one ? [`${one[0]}[${one[1]}]`, one[2]] : ["", ""]);
  const rows = tops[0].map((_, rank) => tops.flatMap((top) => cells(top[rank])));
  $("token").replaceChildren(
    make("h2", {}, `step ${step}, KL ${kl}`),
    table(data.sides.flatMap((side) => [side, ""]), rows),
    hint("The likeliest tokens of each side. Click any token of a reply."),
  );
}

function unpack(text) {
  const bytes = atob(text), bits = new Uint32Array(bytes.length / 2);
  for (let i = 0; i < bits.length; i++) bits[i] = (bytes.charCodeAt(2 * i) << 16) | (bytes.charCodeAt(2 * i + 1) << 24);
  return new Float32Array(bits.buffer);
}

const layers = data.layers.map((one, index) => ({ ...one, index, limit: Number(one.limit), peak: Number(one.peak) }));
const steps = data.steps.map(([first, last]) => (first === last ? `${first}` : `${first}-${last}`));
const errors = Object.fromEntries(Object.entries(data.errors).map(([kind, text]) => [kind, unpack(text)]));
const view = { shown: layers, layer: layers[0], step: 0, width: 0, height: clamp(steps.length * 14, 42, 192) };

function error(kind, layer, step) {
  return kind === "excess" ? error("own", layer, step) / layer.limit : errors[kind][layer.index * steps.length + step];
}
const worstStep = (kind, layer) => worstOf([...steps.keys()], (step) => error(kind, layer, step));
const left = (place) => LEFT + (place * view.width) / view.shown.length;

// Where layers or steps outnumber pixels, a pixel stands for several and shows the worst, so that no fault vanishes.
function cellAt(column, line, columns, lines) {
  const span = (at, parts, count) => [Math.floor((at * count) / parts), Math.floor(((at + 1) * count) / parts)];
  const [x0, x1] = span(column, columns, view.shown.length), [y0, y1] = span(line, lines, steps.length);
  let best = { layer: view.shown[x0], step: y0, value: NaN };
  for (let x = x0; x < x1; x++) {
    for (let y = y0; y < y1; y++) {
      const value = error(view.measure, view.shown[x], y);
      if (exceeds(value, best.value)) best = { layer: view.shown[x], step: y, value };
    }
  }
  return best;
}

function drawHeat() {
  const canvas = $("heat"), theme = getComputedStyle(document.documentElement);
  const rgb = (hex) => [1, 3, 5].map((at) => parseInt(hex.trim().slice(at, at + 2), 16));
  const names = theme.getPropertyValue("--ramp").trim().split(/\s+/), stops = names.map(rgb);
  const broken = rgb(theme.getPropertyValue("--broken")), [low, high] = SCALES[view.measure];
  canvas.width = clamp(view.shown.length, 1, Math.floor(view.width / 2));
  canvas.height = Math.min(steps.length, view.height / 2);
  canvas.style.cssText = `left:${LEFT}px;top:${TOP}px;width:${view.width}px;height:${view.height}px`;
  const context = canvas.getContext("2d"), image = context.createImageData(canvas.width, canvas.height);
  for (let at = 0; view.shown.length && at < canvas.width * canvas.height; at++) {
    const { value } = cellAt(at % canvas.width, Math.floor(at / canvas.width), canvas.width, canvas.height);
    if (Number.isNaN(value)) continue;
    const depth = clamp((Math.log10(value) - low) / (high - low), 0, 0.9999) * (stops.length - 1), i = Math.floor(depth);
    const colour = value === Infinity ? broken : stops[i].map((from, c) => from + (stops[i + 1][c] - from) * (depth - i));
    image.data.set([...colour, 255], 4 * at);
  }
  context.putImageData(image, 0, 0);
  const ramp = make("span", { class: "ramp", style: `background:linear-gradient(90deg,${names})` });
  const swatch = errors[view.measure === "excess" ? "own" : view.measure].includes(Infinity);
  $("scale").replaceChildren(
    `\u2264 ${figure(10 ** low, 1)}`, ramp, `\u2265 ${figure(10 ** high, 1)}`,
    ...(swatch ? [make("span", { class: "swatch" }), "NaN, Inf or another shape"] : []),
  );
}

// Marks stay off the picked layer itself, which may be only a pixel or two wide.
function cursor(draw) {
  const place = view.shown.indexOf(view.layer);
  return path("cursor", place < 0 ? "" : draw(left(place + 0.5)));
}

function drawFrame() {
  const bottom = TOP + view.height, parts = [label(LEFT - 4, TOP + 10, `step ${data.steps[0][0]}`)];
  if (steps.length > 1) parts.push(label(LEFT - 4, bottom - 2, `${data.steps.at(-1)[1]}`));
  let block, free = LEFT;
  view.shown.forEach((layer, place) => {
    const number = layer.name.match(/\.(\d+)(\.|$)/)?.[1], x = left(place);
    if (number !== undefined && number !== block && x >= free && x < LEFT + view.width - 16) {
      parts.push(path("grid", `M${x} ${bottom}v14`), label(x + 3, bottom + 13, number, "start"));
      free = x + 30;
    }
    block = number ?? block;
    if (layer.flagged) parts.push(path("flag", `M${left(place + 0.5) - 5} 3h10l-5 9z`));
  });
  if (block !== undefined) parts.push(label(LEFT - 4, bottom + 13, "block"));
  const y = TOP + ((view.step + 0.5) * view.height) / steps.length;
  $("frame").setAttribute("height", bottom + 17);
  const w = Math.max(view.width / view.shown.length, 8), h = Math.max(view.height / steps.length, 8);
  $("frame").replaceChildren(...parts, cursor((x) => `M${x - w / 2} ${y - h / 2}h${w}v${h}h${-w}zM${x} ${bottom}v5`));
}

// A chart on a logarithmic axis, with one place for each layer of the heat map above it.
function drawChart(svg, [low, high, unbounded], bars, lines) {
  const bottom = svg.getAttribute("height") - 6, parts = [], thickness = Math.max((0.8 * view.width) / view.shown.length, 1);
  const y = (value) => (bottom - clamp((Math.log10(value) - low) / (high - low), 0, 1) * (bottom - 6)).toFixed(1);
  for (let decade = high; decade >= low; decade -= Math.ceil((high - low) / 5)) {
    parts.push(path("grid", `M${LEFT} ${y(10 ** decade)}h${view.width}`));
    const text = (decade === low ? "\u2264 " : "") + figure(10 ** decade, 1);
    parts.push(label(LEFT - 4, +y(10 ** decade) + 4, unbounded && decade === high ? "NaN, Inf" : text));
  }
  const trace = (size, draw) =>
    view.shown.map((layer, place) => (Number.isNaN(size(layer)) ? "" : draw(left(place + 0.5), size(layer)))).join("");
  const bar = (x, value) => `M${x - thickness / 2} ${bottom}V${y(value)}h${thickness}V${bottom}z`;
  for (const [kind, size] of Object.entries(bars)) {
    parts.push(path(kind, trace(size, (x, value) => (value === Infinity ? "" : bar(x, value)))));
    parts.push(path("broken", trace(size, (x, value) => (value === Infinity ? bar(x, value) : ""))));
  }
  const reach = view.shown.length > 1 ? 0 : view.width / 2;
  for (const [kind, size] of Object.entries(lines)) {
    parts.push(path(kind, trace(size, (x, value) => `L${x - reach} ${y(value)}h${2 * reach}`).replace("L", "M")));
  }
  svg.replaceChildren(...parts, cursor((x) => `M${x} ${bottom}v6`));
}

function drawCharts() {
  const decades = (values, least) => {
    const logs = values.map(Math.log10).filter(Number.isFinite), unbounded = values.includes(Infinity);
    const high = Math.ceil(logs.reduce((a, b) => Math.max(a, b), least)) + unbounded;
    return [clamp(Math.floor(logs.reduce((a, b) => Math.min(a, b), high)), high - 5, high - 2), high, unbounded];
  };
  const accumulated = (layer) => layer.accumulated, own = (layer) => layer.own;
  const blamed = (layer) => (layer.flagged ? layer.own : NaN);
  const range = decades(layers.flatMap((layer) => [layer.accumulated, layer.own]), -3);
  drawChart($("depth"), range, { own, blamed }, { accumulated });
  const peak = (layer) => layer.peak, top = worstOf(layers, peak);
  drawChart($("headroom"), [0, ...decades(layers.map(peak), 5).slice(1)], { peak }, { limit: () => F16_MAX });
  $("headroom-note").replaceChildren(
    "each layer's largest magnitude", make("i", { class: "limit" }), "65504. ",
    Number.isNaN(top.peak) ? "Not measured." : `Least: ${headroom(top)} in ${top.name}`,
  );
}

const headroom = (layer) => `${figure(F16_MAX / layer.peak)}\u00d7${layer.peak > F16_MAX ? " (overflows)" : ""}`;

function histogram({ counts, range }) {
  const most = Math.log1p(Math.max(...counts.flat())), width = 360 / counts[0].length;
  const y = (count) => 64 - (60 * Math.log1p(count)) / most;
  return make(
    "svg", { id: "histogram", viewBox: "0 0 360 78", role: "img", "aria-label": "Histogram of both sides" },
    path("actual", counts[0].map((count, bin) => `M${bin * width + 1} 64V${y(count)}h${width - 2}V64z`).join("")),
    path("expected", `M0 64${counts[1].map((count) => `V${y(count)}h${width}`).join("")}V64`),
    label(0, 76, range[0], "start"), label(360, 76, range[1]),
  );
}

function cellText(layer, step) {
  const values = Object.keys(errors).sort().reverse().map((kind) => `${kind} ${figure(error(kind, layer, step))}`);
  return `step ${steps[step]}: ${values.join(", ")}`;
}

function showLayer() {
  const { layer } = view, { profile } = layer, parts = [make("h2", {}, layer.name)];
  if (steps.length) parts.push(make("p", { id: "picked-error" }, `Error at ${cellText(layer, view.step)}`));
  const facts = [
    Number.isNaN(layer.limit) ? "" : `Limit of own error ${figure(layer.limit)}. `,
    layer.peak > 0 ? `Largest magnitude ${figure(layer.peak, 3)}, f16 headroom ${headroom(layer)}. ` : "",
  ];
  parts.push(hint(...facts, layer.where));
  if (profile) {
    const names = ["type", "min", "max", "mean", "std", "NaN", "Inf"];
    const rows = names.map((name, i) => [name, ...profile.statistics.map((side) => side[i])]);
    parts.push(table(["", ...data.sides], rows.filter((cells, i) => i < 5 || cells[1] !== "0" || cells[2] !== "0")));
    if (profile.worst.length) parts.push(make("h3", {}, "Worst values"), table(["at", ...data.sides, "gap"], profile.worst));
    if (profile.counts.length) {
      const key = ["actual", "expected"].flatMap((kind, side) => [make("i", { class: kind }), data.sides[side]]);
      parts.push(make("h3", {}, "Histogram ", make("span", { class: "hint" }, "log counts", ...key)), histogram(profile));
    }
  }
  $("layer").replaceChildren(...parts);
}

function pick(layer, step = worstStep(view.measure, layer)) {
  Object.assign(view, { layer, step });
  drawFrame();
  drawCharts();
  showLayer();
}

function draw() {
  view.measure = $("measure").value;
  view.width = Math.max($("map").clientWidth - LEFT - 6, 10);
  view.shown = layers.filter((layer) => layer.name.includes($("filter").value.trim()));
  $("cell").textContent = `${view.shown.length} of ${layers.length} layers. Click a cell, or use the arrow keys.`;
  drawHeat();
  pick(view.layer, view.step);
}

function cellUnder(event) {
  const canvas = $("heat"), box = canvas.getBoundingClientRect();
  const part = (offset, size, count) => clamp(Math.floor((offset / size) * count), 0, count - 1);
  const column = part(event.clientX - box.left, box.width, canvas.width);
  if (event.currentTarget !== $("map")) return cellAt(column, 0, canvas.width, 1);
  return cellAt(column, part(event.clientY - box.top, box.height, canvas.height), canvas.width, canvas.height);
}

function startLayers() {
  for (const layer of layers) {
    for (const kind of ["own", "accumulated"]) layer[kind] = errors[kind] ? error(kind, layer, worstStep(kind, layer)) : NaN;
  }
  view.measure = $("measure").value;
  view.layer = layers[data.focus] ?? worstOf(layers, (layer) => layer[view.measure]);
  view.step = worstStep(view.measure, view.layer);
  for (const target of [$("map"), $("depth"), $("headroom")]) {
    target.onpointermove = target.onclick = (event) => {
      if (!view.shown.length) return;
      const { layer, step } = cellUnder(event);
      $("cell").textContent = `${layer.name}, ${cellText(layer, step)}`;
      if (event.type === "click") pick(layer, step);
    };
  }
  $("map").onkeydown = (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!move || !view.shown.length) return;
    event.preventDefault();
    const place = clamp(view.shown.indexOf(view.layer) + move[0], 0, view.shown.length - 1);
    pick(view.shown[place], clamp(view.step + move[1], 0, steps.length - 1));
  };
  $("measure").onchange = $("filter").oninput = window.onresize = draw;
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
  draw();
}

const tokens = [...document.querySelectorAll("button[data-step]")];
for (const button of tokens) button.onclick = () => pickToken(button);
if (tokens.length) {
  const kl = (button) => Number(data.choices[button.dataset.step]?.[0]);
  const measured = tokens.filter((button) => !button.classList.contains("unmeasured"));
  pickToken(document.querySelector("button.parted") ?? (measured.length ? worstOf(measured, kl) : tokens[0]));
}
if (steps.length) startLayers();
else if (layers.length) showLayer();
