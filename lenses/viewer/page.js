"use strict";
// All that the page shows follows from `view`, which the address holds too. The menus only display it.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { stages, tokens, patches, readings } = data;
const LABELS = { kl: "KL to the final stage", rank: "rank of the word" };
const PRINTED_COLUMNS = 8;
const figures = [...document.querySelectorAll("figure")];
const view = {};

// A column is a text position, or an image, for which it shows the patch that is chosen there.
const imagesWithPatches = [...new Set(patches.map((patch) => patch.image))];
const columns = [
  ...tokens.map((token, index) => ({ ...token, index })),
  ...imagesWithPatches.map((image) => {
    const index = patches.findIndex((patch) => patch.image === image);
    return { image, index, position: patches[index].position, role: "image", label: `image ${image}` };
  }),
].sort((a, b) => a.position - b.position);
const isImage = (column) => column.image !== undefined;

// Every string of the user's or the model's reaches the page through here, as text.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

const escaped = (character) => `\\u${character.codePointAt(0).toString(16).padStart(4, "0")}`;
const quoted = (token) => JSON.stringify(token).replace(/(?! )[\p{Z}\p{Cc}\p{Cf}]/gu, escaped);
const visible = (token) => quoted(token).slice(1, -1).replace(/\\(["\\])/g, "$1").replace(/^ +$/, (all) => "·".repeat(all.length));
const rounded = (value) => String(Number(value.toPrecision(2)));

// What a lens reads of the texts or of the patches.
const needsMark = () => !readings[view.lens].readsImages;
const patchLens = () => (needsMark() && !view.unfitted ? readings.length - 1 : view.lens);
const sheetOf = (column) => (isImage(column) ? readings[patchLens()].patches : readings[view.lens].text);
const cellOf = (sheet, row, index) => row * sheet.count + index;
const named = (sheet, cell, place) => sheet.names[sheet.order[cell * sheet.depth + place]];

// A word may be typed as the page spells it: with escapes, or in quotation marks for exactly that token.
function spellings(typed) {
  const isQuoted = /^".+"$/s.test(typed);
  let word = typed;
  try {
    word = JSON.parse(isQuoted ? typed : `"${typed}"`);
  } catch {
    // It has a backslash or a quotation mark of its own.
  }
  if (isQuoted) return [word];
  return word.trim() ? [...new Set([` ${word.trim()}`, word, typed])] : [word];
}

// Exact for the words that the page was made with; otherwise as deep as each cell's list goes.
function ranksOf(sheet) {
  if (sheet.ranks.has(view.word)) return { value: (cell) => sheet.ranks.get(view.word)[cell], lowest: 10000 };
  const known = (texts) => texts.map((text) => sheet.names.indexOf(text)).filter((at) => at >= 0);
  const exact = known(spellings(view.word));
  const wanted = exact.length || view.word.startsWith('"') ? exact : known([view.word.trim().toLowerCase()]);
  if (!view.word || !wanted.length) return null;
  const listed = (cell) => sheet.order.subarray(cell * sheet.depth, (cell + 1) * sheet.depth);
  const note = `Ranks of ${wanted.map((at) => quoted(sheet.names[at])).join(" or ")}, down to ${sheet.depth}.`;
  return { value: (cell) => listed(cell).findIndex((at) => wanted.includes(at)) + 1 || Infinity, lowest: sheet.depth, note };
}

// How to colour a sheet's cells, or null if it has not measured that.
function scaleOf(sheet) {
  if (view.colour === "rank") {
    const ranks = ranksOf(sheet);
    const darkness = (rank) => Math.max(0, 1 - Math.log(rank) / Math.log(ranks.lowest + 1));
    return ranks && { ...ranks, darkness, ends: [ranks.lowest, 1] };
  }
  const valuesOf = (each) => (view.colour === "word" ? each.words.get(view.word) : each.measures.get(view.colour));
  const values = valuesOf(sheet);
  if (!values) return null;
  // Lenses of one kind share a scale, so that the switch compares them.
  const alike = readings.flatMap((each) => [each.text, each.patches]).filter((each) => each?.strength === sheet.strength);
  const largest = (each) => (valuesOf(each) ?? []).reduce((a, b) => Math.max(a, b), 1e-6);
  const most = view.colour === "probability" ? 1 : Math.max(...alike.map(largest));
  // A few early cells have a KL many times the rest's.
  const stretch = view.colour === "kl" ? Math.log1p : (value) => value;
  const darkness = (value) => Math.max(0, stretch(value) / stretch(most));
  return { value: (cell) => values[cell], darkness, ends: [0, rounded(most) + (view.colour === "kl" ? " (log scale)" : "")] };
}

// Black on the paler cells and white on the darker gives every one a contrast above 4.5.
function shade(element, darkness) {
  const lightness = 98 - 70 * darkness;
  element.style.cssText = `background: hsl(210 70% ${lightness}%); color: ${lightness < 46.45 ? "white" : "black"}`;
}

function paintColumn(column, scale = scaleOf(sheetOf(column))) {
  const sheet = sheetOf(column);
  column.cells.forEach((element, row) => {
    const cell = cellOf(sheet, row, column.index);
    const value = scale?.value(cell);
    const showsRank = scale && view.colour === "rank";
    element.textContent = showsRank ? (value < Infinity ? value : `>${scale.lowest}`) : visible(named(sheet, cell, 0));
    element.classList.toggle("unfitted", isImage(column) && needsMark() && view.unfitted);
    shade(element, scale ? scale.darkness(value) : 0);
  });
}

// The picture shows through where the measure is high, and is dimmed elsewhere.
function paintMap() {
  if (!patches.length) return;
  const sheet = readings[patchLens()].patches;
  const scale = scaleOf(sheet);
  const rows = view.greatest ? stages.map((_, row) => row) : [view.row];
  const best = view.colour === "rank" ? Math.min : Math.max;
  const values = patches.map((_, index) => scale && best(...rows.map((row) => scale.value(cellOf(sheet, row, index)))));
  const split = new Set(patches.filter((patch) => patch.coarse).map((patch) => patch.image));
  const isShown = (patch) => patch.coarse === view.coarse || !split.has(patch.image);
  const top = scale && values.filter((_, index) => isShown(patches[index])).reduce((a, b) => best(a, b));
  patches.forEach((patch, index) => {
    const share = !scale ? 1 : view.colour === "rank" ? scale.darkness(values[index]) : Math.max(0, values[index]) / (top || 1);
    patch.element.style.background = `rgb(8 16 40 / ${0.82 * (1 - share)})`;
    patch.element.hidden = !isShown(patch);
  });
  const what = view.colour === "word" ? `${sheet.strength} of ${quoted(view.word)}` : (LABELS[view.colour] ?? view.colour);
  const when = view.greatest ? "over all stages" : `at stage ${stages[view.row]}`;
  const brightest = top < Infinity ? `Brightest: ${view.colour === "rank" ? top : rounded(top)}.` : "It is in no list there.";
  const mark = needsMark() && view.unfitted ? ", never fitted on images" : "";
  const lens = `${readings[patchLens()].name}${mark}`;
  const hint = needsMark() && !view.unfitted ? " The other lens may have it: see below." : "";
  $("map-caption").textContent = scale ? `${lens}: ${what}, ${when}. ${brightest}` : `${lens}: nothing to map.${hint}`;
}

function describe() {
  const column = columns[view.column];
  const sheet = sheetOf(column);
  const cell = cellOf(sheet, view.row, column.index);
  const patch = isImage(column) ? patches[column.index] : null;
  for (const element of document.querySelectorAll(".chosen")) element.classList.remove("chosen");
  for (const element of [column.cells[view.row], column.foot, column.span, patch?.element]) element?.classList.add("chosen");
  const what = patch ? `a patch, by the ${readings[patchLens()].name}` : quoted(column.text);
  $("place").textContent = `Stage ${stages[view.row]}, position ${(patch ?? column).position}: ${what}`;
  $("top").replaceChildren();
  sheet.strengths[cell].forEach((strength, place) => {
    const row = add($("top"), "tr");
    add(row, "td", quoted(named(sheet, cell, place)));
    add(row, "td", strength.toFixed(3));
  });
  const rest = [...sheet.measures].slice(1).map(([name, values]) => `${LABELS[name] ?? name} ${values[cell].toFixed(2)}`);
  $("measures").textContent = rest.join(", ") + (rest.length ? " (nats)" : "");
  document.body.classList.toggle("pinned", view.pinned);
  $("pin").textContent = view.pinned ? "Pinned. Escape, or a second click, lets go." : "Click or use the arrow keys to pin a cell.";
}

function paint() {
  const { text } = readings[view.lens];
  const colours = [...text.measures.keys(), ...(text.words.size ? ["word"] : []), "rank"];
  if (!colours.includes(view.colour)) view.colour = colours[0];
  const label = (name) => (name === "word" ? `${text.strength} of the word` : (LABELS[name] ?? name));
  $("colour").replaceChildren(...colours.map((name) => new Option(label(name), name)));
  $("colour").value = view.colour;
  $("lens").selectedIndex = view.lens;
  if ($("word").value !== view.word) $("word").value = view.word;
  for (const name of ["greatest", "coarse", "unfitted"]) $(name).checked = view[name];
  $("unfitted").parentElement.hidden = !needsMark();
  const scale = scaleOf(text);
  [$("palest").textContent, $("darkest").textContent] = scale?.ends ?? ["", ""];
  $("legend").style.visibility = scale ? "" : "hidden";
  const unknown = view.colour === "word"
    ? `This is known only for ${[...text.words.keys()].map(quoted).join(", ")}.`
    : `Nothing is measured: it is in no cell's top ${text.depth}, or is not one token or word of this lens.`;
  $("note").textContent = scale ? (scale.note ?? "") : view.word ? unknown : "Type a word.";
  const patchScale = patches.length ? scaleOf(readings[patchLens()].patches) : null;
  for (const column of columns) paintColumn(column, isImage(column) ? patchScale : scale);
  paintMap();
  describe();
}

function writeAddress() {
  const column = columns[view.column];
  const shown = { lens: readings[view.lens].name, colour: view.colour, word: view.word, stage: stages[view.row] };
  shown.position = (isImage(column) ? patches[column.index] : column).position;
  for (const name of ["pinned", "greatest", "coarse", "unfitted"]) shown[name] = Number(view[name]);
  // A notebook's frame has no address of its own.
  if (location.protocol !== "about:") history.replaceState(null, "", `#${new URLSearchParams(shown)}`);
}

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const orElse = (index, fallback) => (index < 0 ? fallback : index);
  const flag = (name, fallback) => (given.has(name) ? given.get(name) === "1" : fallback);
  const at = (name) => (each) => given.has(name) && String(each.position ?? each) === given.get(name);
  view.lens = orElse(readings.findIndex((each) => each.name === given.get("lens")), 0);
  view.word = given.get("word") ?? data.word;
  view.colour = given.get("colour") ?? (data.word ? (patches.length ? "word" : "rank") : "");
  view.row = orElse(stages.findIndex(at("stage")), stages.length - 1);
  view.column = orElse(columns.findIndex(at("position")), columns.length - 1);
  const patch = patches.findIndex(at("position"));
  if (patch >= 0) view.column = columnOfPatch(patch);
  view.greatest = flag("greatest", Boolean(data.word));
  for (const name of ["pinned", "coarse", "unfitted"]) view[name] = flag(name, false);
  paint();
  reveal();
}

function columnOfPatch(index) {
  const number = columns.findIndex((column) => column.image === patches[index].image);
  columns[number].index = index;
  return number;
}

// Within the page's own panels. scrollIntoView would move a notebook too.
function reveal() {
  const main = document.querySelector("main");
  const frame = main.getBoundingClientRect();
  const cell = columns[view.column].cells[view.row].getBoundingClientRect();
  const overshoot = (start, end, low, high) => Math.min(start - low, 0) || Math.max(end - high, 0);
  main.scrollLeft += overshoot(cell.left, cell.right, frame.left + 50, frame.left + main.clientWidth);
  main.scrollTop += overshoot(cell.top, cell.bottom, frame.top, frame.top + main.clientHeight - 20);
}

function choose({ row = view.row, column = view.column, patch }, pinned) {
  const rowChanged = row !== view.row;
  Object.assign(view, { row, column: patch === undefined ? column : columnOfPatch(patch), pinned });
  if (patch !== undefined) paintColumn(columns[view.column]);
  if (rowChanged) paintMap();
  describe();
}

function pointable(element, place) {
  const isChosen = () => element.classList.contains("chosen");
  // Not mouseenter, which also fires when the grid scrolls under a still pointer.
  element.onmousemove = () => {
    if (view.pinned || isChosen()) return;
    choose(place, false);
    if (place.row === undefined) reveal();
  };
  element.onclick = () => {
    choose(place, !(view.pinned && isChosen()));
    if (place.row === undefined) reveal();
    writeAddress();
  };
}

function nearestPatch(from, dx, dy) {
  const centre = ({ box }) => [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2];
  const [x, y] = centre(patches[from]);
  const distance = (patch) => {
    const [along, across] = [[dx, dy], [dy, dx]].map(([u, v]) => (centre(patch)[0] - x) * u + (centre(patch)[1] - y) * v);
    const reachable = along > 1e-3 && patch.image === patches[from].image && !patch.element.hidden;
    return reachable ? along + 2 * Math.abs(across) : Infinity;
  };
  const distances = patches.map(distance);
  const least = distances.reduce((a, b) => Math.min(a, b));
  return least < Infinity ? distances.indexOf(least) : from;
}

function onKey(event) {
  const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (event.target.matches("select, #word") || event.altKey || event.metaKey || !(step || event.key === "Escape")) return;
  event.preventDefault();
  const within = (number, count) => Math.min(Math.max(number, 0), count - 1);
  const column = columns[view.column];
  if (!step) choose({}, false);
  else if (event.shiftKey && isImage(column)) choose({ patch: nearestPatch(column.index, ...step) }, true);
  else choose({ row: within(view.row - step[1], stages.length), column: within(view.column + step[0], columns.length) }, true);
  reveal();
  writeAddress();
}

// Paper cannot scroll, so it gets the grid a few columns at a time.
function layOutForPrint() {
  $("printed").replaceChildren();
  for (let start = 1; start <= columns.length; start += PRINTED_COLUMNS) {
    const table = add($("printed"), "table");
    for (const { cells } of $("grid").rows) {
      const shown = [cells[0], ...Array.prototype.slice.call(cells, start, start + PRINTED_COLUMNS)];
      add(table, "tr").append(...shown.map((cell) => cell.cloneNode(true)));
    }
  }
}

function unpack(sheet) {
  const bytes = Uint8Array.from(atob(sheet.order), (character) => character.charCodeAt(0));
  sheet.order = new (sheet.wide ? Uint32Array : Uint16Array)(bytes.buffer);
  for (const name of ["measures", "ranks", "words"]) sheet[name] = new Map(sheet[name]);
}

function buildGrid() {
  const body = add($("grid"), "tbody");
  for (const column of columns) column.cells = [];
  stages.forEach((stage, row) => {
    const line = body.insertRow(0);
    add(line, "th", stage);
    columns.forEach((each, column) => pointable((each.cells[row] = add(line, "td")), { row, column }));
  });
  const foot = add(add($("grid"), "tfoot"), "tr");
  add(foot, "th", "stage");
  for (const column of columns) {
    column.foot = add(foot, "th", visible(column.label), column.role);
    column.foot.title = column.role;
  }
}

function buildInput() {
  const numbers = new Map(columns.map((column, number) => [column.position, number]));
  for (const { text, role, position } of data.prompt) {
    const number = numbers.get(position);
    const span = add($("prompt"), "span", text, number === undefined ? `${role} outside` : role);
    if (number !== undefined) pointable((columns[number].span = span), { column: number });
  }
  for (const role of new Set(data.prompt.map((token) => token.role))) add($("roles"), "span", role, role);
  patches.forEach((patch, index) => {
    const [x0, y0, x1, y1] = patch.box.map((edge) => 100 * edge);
    patch.element = add(figures[patch.image], "div", "", "patch");
    patch.element.style.inset = `${y0}% ${100 - x1}% ${100 - y1}% ${x0}%`;
    pointable(patch.element, { patch: index });
  });
  for (const image of imagesWithPatches) {
    figures[image].classList.add("mapped");
    figures[image].style.setProperty("--aspect", data.aspects[image]);
  }
  $("coarse").parentElement.hidden = !patches.some((patch) => patch.coarse);
  $("map-options").hidden = !patches.length;
}

function onChange(id, read) {
  $(id).oninput = () => {
    Object.assign(view, read($(id)));
    paint();
    writeAddress();
  };
}

for (const each of readings) {
  [each.text, each.patches].filter(Boolean).forEach(unpack);
  $("lens").add(new Option(each.name));
}
buildGrid();
buildInput();
onChange("lens", (menu) => ({ lens: menu.selectedIndex }));
onChange("colour", (menu) => ({ colour: menu.value }));
onChange("word", ({ value }) => {
  const isKnown = patches.length && readings[view.lens].text.words.has(value);
  return { word: value, colour: value ? (isKnown ? "word" : "rank") : "" };
});
for (const name of ["greatest", "coarse", "unfitted"]) onChange(name, (box) => ({ [name]: box.checked }));
addEventListener("keydown", onKey);
addEventListener("hashchange", readAddress);
addEventListener("pageshow", readAddress);
addEventListener("beforeprint", layOutForPrint);
matchMedia("print").onchange = layOutForPrint;
readAddress();
