"use strict";
// Users' text enters the page through text nodes only, never as markup.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const F16_MAX = 65504;
const LEFT = 52, TOP = 22;
// How many pixels from a marked layer a click still means it: above the heat map, and in the charts.
const MARK_REACH = 24, BAR_REACH = 5;
// An accumulated error of so many times the own one is called inherited.
const INHERITED = 10;
const MEASURES = { own: "own error", accumulated: "accumulated error", excess: "own error over its limit" };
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

// Scrolls each reply to a step, or to its end if it is shorter. The page itself stays where it is.
function revealStep(step) {
  for (const reply of document.querySelectorAll("[data-side]")) {
    const token = reply.querySelector(`[data-step="${step}"]`) ?? reply.lastElementChild;
    if (!token) continue;
    const top = token.offsetTop - reply.scrollTop;
    if (top < 0 || top + token.offsetHeight > reply.clientHeight) reply.scrollTop += top - reply.clientHeight / 2;
  }
}

function pickToken(button) {
  const step = button.dataset.step, choice = data.choices[step];
  const alike = [...document.querySelectorAll(`button[data-step="${step}"]:not(.unmeasured, .fit)`)];
  const measured = alike.includes(button);
  for (const one of document.querySelectorAll(".picked")) one.classList.remove("picked");
  for (const one of measured ? alike : [button]) one.classList.add("picked");
  revealStep(step);
  if (!measured) {
    const why = "Not measured: at this step the two sides were not fed the same tokens, or have no logits to compare.";
    const said = button.classList.contains("fit") ? make("p", {}, data.fits[step]) : hint(why);
    $("token").replaceChildren(make("h2", {}, `step ${step}: '${button.textContent}'`), said);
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
// `chosen` is the cell that the reader last picked, which a search may hide for a while.
const view = { shown: layers, layer: layers[0], step: 0, chosen: null, width: 0, height: clamp(steps.length * 14, 42, 192) };

function error(kind, layer, step) {
  return kind === "excess" ? error("own", layer, step) / layer.limit : errors[kind][layer.index * steps.length + step];
}
const worstStep = (kind, layer) => worstOf([...steps.keys()], (step) => error(kind, layer, step));
const worstError = (kind, layer) => (kind === "excess" ? layer.own / layer.limit : layer[kind]);
const largest = () => worstOf(view.shown, (layer) => worstError(view.measure, layer));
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
    if (layer.flagged) parts.push(path("flag", `M${left(place + 0.5) - 8} 6h16l-8 14z`));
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

function showCell({ layer, step }) {
  const isHovered = Boolean(layer) && (layer !== view.layer || step !== view.step);
  const start = isHovered ? "Under the pointer (click to pick): " : "";
  $("cell").classList.toggle("hovered", isHovered);
  $("cell").textContent = layer ? `${start}${layer.name}, ${cellText(layer, step)}` : "";
}

// A button that picks a layer, also one that the search hides.
function link(layer) {
  const button = make("button", {}, layer.name);
  button.onclick = () => {
    if (!view.shown.includes(layer)) {
      $("filter").value = "";
      draw();
    }
    choose(layer);
  };
  return button;
}

// Names the marked layer and the largest error among the layers that are shown.
function showLeads() {
  const parts = [], top = view.shown.length ? largest() : null, mark = firstMarked();
  if (top && !Number.isNaN(worstError(view.measure, top))) {
    const size = worstError(view.measure, top), scope = view.shown.length < layers.length ? " of those shown" : "";
    const place = size ? [" in ", link(top), ` at step ${steps[worstStep(view.measure, top)]}`] : [];
    parts.push(make("span", { id: "largest" }, `Largest ${MEASURES[view.measure]}${scope}: ${figure(size)}`, ...place, "."), " ");
  }
  if (mark && mark !== top) parts.push(make("span", {}, "\u25bc marks ", link(mark), "."));
  const hidden = layers[data.focus] ?? layers.find((layer) => layer.flagged);
  if (!mark && hidden && view.shown.length) parts.push(make("span", { id: "hidden" }, "The search hides \u25bc ", link(hidden), "."));
  $("leads").replaceChildren(...parts);
}

function showLayer() {
  if (!view.layer) {
    $("layer").replaceChildren(hint("No layer matches the search."));
    return;
  }
  const { layer } = view, { profile } = layer, parts = [make("h2", {}, layer.name)];
  if (steps.length) parts.push(make("p", { id: "picked-error" }, `Error at ${cellText(layer, view.step)}`));
  if (errors.own && error("accumulated", layer, view.step) > INHERITED * Math.max(error("own", layer, view.step), 1e-4)) {
    const mark = layers.find((one) => one.flagged && one.index < layer.index);
    const from = mark ? [", such as ", link(mark)] : [];
    parts.push(make("p", { id: "inherited" }, "Nearly all of this error comes from earlier layers", ...from, ". The values below do not show it."));
  }
  const facts = [
    Number.isNaN(layer.limit) ? "" : `Limit of own error ${figure(layer.limit)}. `,
    layer.peak > 0 ? `Largest magnitude ${figure(layer.peak, 3)}, f16 headroom ${headroom(layer)}. ` : "",
  ];
  parts.push(hint(...facts, layer.where));
  if (profile) {
    const names = ["type", "min", "max", "mean", "std", "NaN", "Inf"];
    const rows = names.map((name, i) => [name, ...profile.statistics.map((side) => side[i])]);
    if (errors.own) parts.push(make("h3", {}, "Fed the reference's inputs"));
    parts.push(table(["", ...data.sides], rows.filter((cells, i) => i < 5 || cells[1] !== "0" || cells[2] !== "0")));
    if (profile.worst.length) parts.push(make("h3", {}, "Worst values"), table(["at", ...data.sides, "gap"], profile.worst));
    if (profile.counts.length) {
      const key = ["actual", "expected"].flatMap((kind, side) => [make("i", { class: kind }), data.sides[side]]);
      parts.push(make("h3", {}, "Histogram ", make("span", { class: "hint" }, "log counts", ...key)), histogram(profile));
    }
  }
  $("layer").replaceChildren(...parts);
}

function pick(layer, step = layer ? worstStep(view.measure, layer) : 0) {
  Object.assign(view, { layer, step });
  drawFrame();
  drawCharts();
  showLayer();
  showCell(view);
}

function choose(layer, step) {
  pick(layer, step);
  view.chosen = { layer, step: view.step };
  $("map").focus({ preventScroll: true });
}

function firstMarked() {
  return view.shown.includes(layers[data.focus]) ? layers[data.focus] : view.shown.find((layer) => layer.flagged);
}

// Text is found anywhere in a name. With a star it is a tap pattern, of a whole name or else of its end.
// A last ".*" takes all that is inside a module, so that a search for a block hides none of its parts.
function search(text) {
  const wanted = text.trim().toLowerCase();
  if (!wanted.includes("*")) return layers.filter((layer) => layer.name.toLowerCase().includes(wanted));
  const translated = (part) => (part === "*" ? "[^.]*" : part[0] === "*" ? ".*" : part.replace(/\W/g, "\\$&"));
  const body = wanted.replace(/\.\*$/, ".**").split(/(\*+)/).map(translated).join("");
  const unlessInput = wanted.endsWith(":input") ? "" : "(?!.*:input$)";
  // The last form finds something while a pattern is still being typed.
  for (const form of [`^${unlessInput}${body}$`, `^${unlessInput}.*[./]${body}$`, body]) {
    const pattern = new RegExp(form, "is"), found = layers.filter((layer) => pattern.test(layer.name));
    if (found.length) return found;
  }
  return [];
}

function draw() {
  view.measure = $("measure").value;
  view.width = Math.max($("map").clientWidth - LEFT - 6, 10);
  view.shown = search($("filter").value);
  $("count").textContent = `${view.shown.length} of ${layers.length} layers. Click a cell, or use the arrow keys.`;
  drawHeat();
  showLeads();
  if (view.shown.includes(view.chosen?.layer)) pick(view.chosen.layer, view.chosen.step);
  else pick(view.shown.length ? (firstMarked() ?? largest()) : null);
}

// A layer can be narrower than a pixel, so its mark and its bar catch the clicks around them.
function markUnder(event) {
  const box = $("heat").getBoundingClientRect(), isInMap = event.currentTarget === $("map");
  const distance = (layer) => Math.abs(box.left - LEFT + left(view.shown.indexOf(layer) + 0.5) - event.clientX);
  const marks = view.shown.filter((layer) => layer.flagged);
  if (!marks.length || (isInMap && event.clientY >= box.top)) return null;
  const layer = worstOf(marks, (one) => -distance(one));
  return distance(layer) <= (isInMap ? MARK_REACH : BAR_REACH) ? { layer, step: worstStep(view.measure, layer) } : null;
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
  for (const target of [$("map"), $("depth"), $("headroom")]) {
    target.onpointermove = target.onclick = (event) => {
      if (!view.shown.length) return;
      const cell = markUnder(event) ?? cellUnder(event);
      if (event.type === "click") choose(cell.layer, cell.step);
      else showCell(cell);
    };
    target.onpointerleave = () => showCell(view);
  }
  $("map").onkeydown = (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!move || !view.shown.length || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const place = clamp(view.shown.indexOf(view.layer) + move[0], 0, view.shown.length - 1);
    choose(view.shown[place], clamp(view.step + move[1], 0, steps.length - 1));
  };
  $("measure").onchange = $("filter").oninput = window.onresize = draw;
  matchMedia("(prefers-color-scheme: dark)").onchange = draw;
  draw();
}

const tokens = [...document.querySelectorAll("button[data-step]")];
for (const button of tokens) button.onclick = () => pickToken(button);
if (tokens.length) {
  const kl = (button) => Number(data.choices[button.dataset.step]?.[0]);
  const measured = tokens.filter((button) => !button.matches(".unmeasured, .fit"));
  pickToken(document.querySelector("button.parted") ?? (measured.length ? worstOf(measured, kl) : tokens[0]));
}
if (steps.length) startLayers();
else if (layers.length) showLayer();
