"use strict";
const $ = (id) => document.getElementById(id);
const { stages, tokens, readings } = JSON.parse($("data").textContent);
const LABELS = { kl: "KL to the final stage", rank: "rank of the word" };
const cells = [];
let pinned = false;
let chosen = stages.length * tokens.length - 1;

// Every string of the user's or the model's reaches the page through here, as text.
function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

const visible = (token) => JSON.stringify(token).slice(1, -1).replace(/\\(["\\])/g, "$1").replace(/^ +$/, "·");
const reading = () => readings[$("lens").selectedIndex];
const named = (cell, place) => reading().names[reading().order[cell * reading().depth + place]];

// Exact for the words that the page was made with; otherwise as deep as each cell's list goes.
function ranksOf(word) {
  const { ranks, names, order, depth } = reading();
  if (ranks.has(word)) return { values: ranks.get(word), lowest: 10000 };
  const known = (...spellings) => [...new Set(spellings)].map((text) => names.indexOf(text)).filter((at) => at >= 0);
  const exact = known(` ${word.trim()}`, word);
  const columns = exact.length ? exact : known(word.trim().toLowerCase());
  const listed = (cell) => order.subarray(cell * depth, (cell + 1) * depth);
  const found = (_, cell) => listed(cell).findIndex((at) => columns.includes(at)) + 1 || Infinity;
  $("note").textContent = !columns.length
    ? `It is in no cell's top ${depth}, or is not one of this lens's tokens or words.`
    : `Ranks of ${columns.map((at) => JSON.stringify(names[at])).join(" or ")}, down to ${depth}.`;
  return { values: cells.map(found), lowest: depth };
}

function paint() {
  const { measures } = reading();
  const colour = $("colour").value;
  $("note").textContent = "";
  const { values, lowest } = colour === "rank" ? ranksOf($("word").value) : { values: measures.get(colour) };
  // Both lenses share a scale, so that the switch compares them.
  const every = readings.flatMap((each) => each.measures.get(colour) ?? []);
  const most = colour === "probability" ? 1 : every.reduce((a, b) => Math.max(a, b), 1e-6);
  $("palest").textContent = lowest ?? 0;
  $("darkest").textContent = lowest ? 1 : most.toPrecision(2);
  cells.forEach((cell, at) => {
    const value = values[at];
    let darkness;
    if (colour === "rank") {
      darkness = Math.max(0, 1 - Math.log(value) / Math.log(lowest + 1));
      cell.textContent = value < Infinity ? value : `>${lowest}`;
    } else {
      darkness = Math.max(0, value / most);
      cell.textContent = visible(named(at, 0));
    }
    cell.style.cssText = `background: hsl(210 70% ${98 - 70 * darkness}%); color: ${darkness > 0.6 ? "white" : "inherit"}`;
  });
  describe(chosen);
}

function describe(cell) {
  cells[chosen].classList.remove("chosen");
  chosen = cell;
  cells[chosen].classList.add("chosen");
  const stage = stages[Math.floor(cell / tokens.length)];
  const token = tokens[cell % tokens.length];
  $("place").textContent = `Stage ${stage}, position ${token.position}: ${JSON.stringify(token.text)}`;
  $("top").replaceChildren();
  reading().strengths[cell].forEach((strength, place) => {
    const row = add($("top"), "tr");
    add(row, "td", JSON.stringify(named(cell, place)));
    add(row, "td", strength.toFixed(3));
  });
  const rest = [...reading().measures].slice(1).map(([name, values]) => `${LABELS[name] ?? name} ${values[cell].toFixed(2)}`);
  $("measures").textContent = rest.join(", ") + (rest.length ? " (nats)" : "");
}

function chooseLens() {
  const before = $("colour").value;
  const options = [...reading().measures.keys(), "rank"];
  $("colour").replaceChildren(...options.map((name) => new Option(LABELS[name] ?? name, name)));
  $("colour").value = options.includes(before) ? before : options[0];
  paint();
}

for (const each of readings) {
  const bytes = Uint8Array.from(atob(each.order), (character) => character.charCodeAt(0));
  each.order = new (each.wide ? Uint32Array : Uint16Array)(bytes.buffer);
  each.measures = new Map(each.measures);
  each.ranks = new Map(each.ranks);
  $("lens").add(new Option(each.name));
}
const body = add($("grid"), "tbody");
for (const stage of stages) {
  const row = body.insertRow(0);
  add(row, "th", stage);
  for (const _ of tokens) {
    const at = cells.push(add(row, "td")) - 1;
    cells[at].onmouseenter = () => pinned || describe(at);
    cells[at].onclick = () => {
      pinned = !pinned || at !== chosen;
      describe(at);
    };
  }
}
const foot = add(add($("grid"), "tfoot"), "tr");
add(foot, "th", "stage");
for (const { text, role } of tokens) {
  add(foot, "th", visible(text), role).title = role;
  add($("prompt"), "span", text, role);
}
for (const role of new Set(tokens.map((token) => token.role))) add($("roles"), "span", role, role);
$("lens").onchange = chooseLens;
$("colour").onchange = paint;
$("word").oninput = () => {
  $("colour").selectedIndex = $("word").value ? $("colour").length - 1 : 0;
  paint();
};
chooseLens();
document.querySelector("main").scrollLeft = $("grid").scrollWidth;
