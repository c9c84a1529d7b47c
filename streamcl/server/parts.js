// What the page is built from. Whatever comes from the server is added as text, and never as markup.
"use strict";

const PATIENCE_MS = 10000;
const $ = (id) => document.getElementById(id);
const drawn = new Map();
let isBusy = false;

function make(tag, attributes, ...children) {
  const isDrawn = ["svg", "line", "polyline", "circle", "text", "title"].includes(tag);
  const made = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function button(text, action, doing) {
  const made = make("button", {type: "button"}, text);
  made.disabled = isBusy;
  made.addEventListener("click", guarded(action, doing));
  return made;
}

function table(titles, rows, ifEmpty, isMarked = () => false) {
  if (!rows.length) return make("p", {class: "dim"}, ifEmpty);
  const row = (tag, cells, marked) => make("tr", marked ? {class: "marked"} : {}, ...cells.map((cell) => make(tag, {}, cell ?? "–")));
  return make("table", {}, row("th", titles), ...rows.map((cells, n) => row("td", cells, isMarked(n))));
}

const prose = (text) => text == null ? null : make("span", {class: "prose"}, text);

// Only when its data has changed, so that a selection or a click is not swept away.
function draw(id, data, content) {
  const text = JSON.stringify(data);
  if (drawn.get(id) !== text) $(id).replaceChildren(...[content()].flat());
  drawn.set(id, text);
}

const count = (n) => n.toLocaleString("en");
const percent = (share) => share == null ? "–" : `${(100 * share).toFixed(1)}%`;
const amount = (n) => n == null ? "–" : n.toLocaleString("en", {maximumSignificantDigits: 4, notation: n && (Math.abs(n) < 1e-6 || Math.abs(n) >= 1e12) ? "scientific" : "standard"});
const signed = (n, format) => (n < 0 ? "−" : "+") + format(Math.abs(n));
const bytes = (n) => n < 2 ** 20 ? `${(n / 1024).toFixed(0)} KiB` : `${(n / 2 ** 20).toFixed(1)} MiB`;
const when = (time) => new Date(typeof time === "number" ? 1000 * time : time).toLocaleString("sv");
const spelled = (label) => label == null ? null : Array.isArray(label) ? label.map(spelled).join(", ") || "no label" : String(label.rawJSON ?? label);

// An integer beyond 2 to the 53 would otherwise become another key.
const parsed = (text) => JSON.parse(text, (_, value, found) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && found?.source ? JSON.rawJSON(found.source) : value);

const chosenName = () => new URLSearchParams(location.hash.slice(1)).get("learner");
const prefix = () => chosenName() == null ? "" : `learners/${encodeURIComponent(chosenName())}/`;

async function ask(route, body, method = "POST") {
  const token = sessionStorage.getItem("token");
  // A header cannot hold other characters, and no token of the server's has any.
  if (/[^ -~]/.test(token ?? "")) throw Object.assign(new Error("That token is wrong."), {status: 401});
  const headers = token ? {Authorization: `Bearer ${token}`} : {};
  const options = body ? {method, body: JSON.stringify(body)} : {signal: AbortSignal.timeout(PATIENCE_MS)};
  const answer = await fetch(route === "learners" ? route : prefix() + route, {headers, cache: "no-store", ...options});
  const text = await answer.text();
  if (answer.ok) return parsed(text);
  let detail = answer.statusText;
  try { detail = JSON.parse(text).detail; } catch { /* A proxy's page is no JSON. */ }
  throw Object.assign(new Error(typeof detail === "string" ? detail : JSON.stringify(detail)), {status: answer.status});
}

function say(id, text) {
  $(id).textContent = text;
  $(id).hidden = !text;
}

// One thing at a time: a rollback waits for the queue, and a second click must not start another.
function setBusy(busy) {
  isBusy = busy;
  document.querySelector("main").setAttribute("aria-busy", busy);
  for (const one of document.querySelectorAll("main button")) one.disabled = busy;
}

function guarded(action, doing = "") {
  return async (event) => {
    event.preventDefault();
    if (isBusy) return;
    setBusy(true);
    say("notice", doing);
    try {
      say("notice", await action() ?? "");
    } catch (error) {
      say("notice", error instanceof TypeError ? "The server did not answer, so this may not have been done." : `That failed: ${error.message}`);
    }
    setBusy(false);
    refresh();
  };
}

async function confirmed(question, verb, doing) {
  [$("question").textContent, $("yes").textContent] = [question, verb];
  $("confirm").returnValue = "";
  $("confirm").showModal();
  await new Promise((resolve) => { $("confirm").onclose = resolve; });
  if ($("confirm").returnValue === "yes") say("notice", `${doing} It waits for the records that are queued…`);
  return $("confirm").returnValue === "yes";
}

function chart(history, key, format, top) {
  const points = history.points.filter((point) => point[key] != null);
  if (!points.length) return make("p", {class: "dim"}, "No sample has been scored since the server started.");
  top ??= Math.max(...points.map((point) => point[key])) || 1;
  const left = 16 + 8 * Math.max(format(top).length, format(top / 2).length);
  const [right, upper, lower, last] = [550, 20, 160, Math.max(history.points.at(-1).at, 1)];
  const x = (at) => left + (right - left) * Math.min(at / last, 1), y = (value) => lower - (lower - upper) * value / top;
  const parts = [0, top / 2, top].flatMap((value) => [
    make("line", {x1: left, x2: right, y1: y(value), y2: y(value), stroke: "var(--line)"}),
    make("text", {x: left - 6, y: y(value) + 4, "text-anchor": "end"}, format(value)),
  ]);
  let named = -Infinity;
  for (const event of history.events) {
    const at = x(event.at);
    parts.push(make("line", {x1: at, x2: at, y1: upper - 4, y2: lower, stroke: "var(--mark)", "stroke-dasharray": "3 3"}));
    if (at - named > 75) parts.push(make("text", {x: Math.min(at + 25, right + 8), y: 12, "text-anchor": "end"}, event.kind));
    if (at - named > 75) named = at;
  }
  const places = points.map((point) => [x(point.at), y(point[key])]);
  parts.push(make("polyline", {points: places.join(" "), fill: "none", stroke: "var(--own)", "stroke-width": 2}));
  points.forEach((point, n) => parts.push(make("circle", {cx: places[n][0], cy: places[n][1], r: 2.5, fill: "var(--own)"},
    make("title", {}, `${when(point.time)}: ${format(point[key])}`))));
  parts.push(make("text", {x: left, y: 178}, when(points[0].time)));
  parts.push(make("text", {x: (left + right) / 2, y: 178, "text-anchor": "middle"}, `${count(last)} samples`));
  parts.push(make("text", {x: right, y: 178, "text-anchor": "end"}, when(points.at(-1).time)));
  return make("svg", {viewBox: "0 0 560 184", role: "img", "aria-label": `Now ${format(points.at(-1)[key])}`}, ...parts);
}
