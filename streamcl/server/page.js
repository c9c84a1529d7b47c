// Whatever comes from the server is added as a text node, and never as markup.
"use strict";

const POLL_MS = 2000, PATIENCE_MS = 10000;
const $ = (id) => document.getElementById(id);
const drawn = new Map();
let target = "class", labels = [], answeredAt = null, chosenKey;

function make(tag, attributes, ...children) {
  const isDrawn = ["svg", "line", "polyline", "circle", "text", "title"].includes(tag);
  const made = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function button(text, action) {
  const made = make("button", {type: "button"}, text);
  made.addEventListener("click", guarded(action));
  return made;
}

function table(titles, rows, ifEmpty) {
  if (!rows.length) return make("p", {class: "dim"}, ifEmpty);
  const row = (tag, cells) => make("tr", {}, ...cells.map((cell) => make(tag, {}, cell ?? "–")));
  return make("table", {}, row("th", titles), ...rows.map((cells) => row("td", cells)));
}

// Only when its data has changed, so that a selection or a click is not swept away.
function draw(id, data, content) {
  const text = JSON.stringify(data);
  if (drawn.get(id) !== text) $(id).replaceChildren(...[content()].flat());
  drawn.set(id, text);
}

const count = (n) => n.toLocaleString("en");
const percent = (share) => share == null ? "–" : `${(100 * share).toFixed(1)}%`;
const amount = (n) => n == null ? "–" : Number(n.toPrecision(4)).toLocaleString("en");
const bytes = (n) => n < 2 ** 20 ? `${(n / 1024).toFixed(0)} KiB` : `${(n / 2 ** 20).toFixed(1)} MiB`;
const when = (time) => new Date(typeof time === "number" ? 1000 * time : time).toLocaleString("sv");
const spelled = (label) => label == null ? null : Array.isArray(label) ? label.map(spelled).join(", ") || "no label" : String(label.rawJSON ?? label);

// An integer beyond 2 to the 53 would otherwise become another key.
const parsed = (text) => JSON.parse(text, (_, value, found) =>
  Number.isInteger(value) && !Number.isSafeInteger(value) && found?.source ? JSON.rawJSON(found.source) : value);

async function ask(route, body) {
  const token = sessionStorage.getItem("token");
  const headers = token ? {Authorization: `Bearer ${token}`} : {};
  const options = body ? {method: "POST", body: JSON.stringify(body)} : {signal: AbortSignal.timeout(PATIENCE_MS)};
  const answer = await fetch(route, {headers, cache: "no-store", ...options});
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

function guarded(action) {
  return async (event) => {
    event.preventDefault();
    say("notice", "");
    try {
      say("notice", await action() ?? "");
    } catch (error) {
      say("notice", error instanceof TypeError ? "The server did not answer, so this may not have been done." : `That failed: ${error.message}`);
    }
    refresh();
  };
}

function confirmed(question, verb) {
  [$("question").textContent, $("yes").textContent] = [question, verb];
  $("confirm").returnValue = "";
  $("confirm").showModal();
  return new Promise((resolve) => { $("confirm").onclose = () => resolve($("confirm").returnValue === "yes"); });
}

function chart(history, key, format, top) {
  const points = history.points.filter((point) => point[key] != null);
  if (!points.length) return make("p", {class: "dim"}, "No sample has been scored since the server started.");
  const [left, right, upper, lower] = [48, 550, 20, 160], last = Math.max(history.points.at(-1).at, 1);
  top ??= Math.max(...points.map((point) => point[key])) || 1;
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

function figures(status, title) {
  const refused = Object.values(status.rejected).reduce((a, b) => a + b);
  const found = [["Samples learned", count(status.samples), `${count(status.classes)} classes`]];
  if (status.replica) {
    found.push(["Staleness", `${status.staleness.toFixed(0)} s`, "since it was known to be current"]);
  } else {
    found.push([title, target === "number" ? amount(status.mean_error) : percent(status.accuracy), `on ${count(status.scored)} recent samples`]);
    found.push(["Queue", count(status.queued), `of ${count(status.queue_size)}; ${count(status.pending)} wait to be joined`]);
  }
  found.push(["FLOPs spent", status.flop_budget ? percent(status.flops / status.flop_budget) : "–", "of the budget so far"]);
  found.push(["Bytes held", bytes(status.nbytes), status.byte_budget ? `of ${bytes(status.byte_budget)}` : "with no cap yet"]);
  found.push(["Refused", count(refused), "records and requests"]);
  return found.map(([name, value, note]) => make("div", {}, make("dt", {}, name), make("dd", {}, value), make("dd", {class: "dim"}, note)));
}

function classes(rows) {
  const missed = (row) => row.scored * (1 - (row.recall ?? 1));
  const shown = (share, row) => share < 0.5 && share != null && row.scored > 4 ? make("span", {class: "bad"}, percent(share)) : percent(share);
  return table(["Label", "Samples", "Stored", "Scored", "Precision", "Recall", "Most often taken for"],
    rows.toSorted((a, b) => missed(b) - missed(a)).map((row) => [
      spelled(row.label), count(row.count), count(row.stored), count(row.scored), shown(row.precision, row), shown(row.recall, row),
      row.confusions ? `${spelled(row.confused_with)} (${row.confusions})` : null,
    ]), "Nothing has been learned yet. Send records to /learn.");
}

async function restore(snapshot) {
  const question = `Go back to ${snapshot.name}, with ${count(snapshot.samples)} samples? All that was learned since is undone. ` +
    "A new snapshot keeps the present learner, and what was forgotten stays forgotten.";
  if (!await confirmed(question, "Restore")) return "";
  const {undo} = await ask("rollback", {snapshot: snapshot.name});
  for (const id of ["answer", "neighbours"]) $(id).replaceChildren();
  return `Restored ${snapshot.name}. To undo that, restore ${undo}.`;
}

function show(status, rows, snapshots, history) {
  [target, labels] = [history.target, rows.map((row) => row.label)];
  const title = {number: "Mean absolute error", labels: "Mean F1", text: "ROUGE-L"}[target] ?? "Accuracy";
  $("plan").textContent = `${status.replica ? "A read-only replica of " : ""}${status.samples ? status.plan : "a learner that waits for its first sample"}`;
  $("score-title").textContent = title;
  for (const part of document.querySelectorAll(".owner")) part.hidden = Boolean(status.replica);
  $("loss-section").hidden = target !== "class";
  $("classes-section").hidden = !["class", "labels"].includes(target);
  $("correct").hidden ||= $("classes-section").hidden;
  draw("figures", status, () => figures(status, title));
  draw("score", history, () => target === "number" ? chart(history, "score", amount) : chart(history, "score", (v) => `${(100 * v).toFixed(0)}%`, 1));
  draw("loss", history, () => chart(history, "log_loss", (v) => v.toFixed(2)));
  draw("classes", rows, () => classes(rows));
  draw("labels", labels, () => labels.map((label) => make("option", {value: spelled(label)})));
  draw("snapshots", snapshots, () => table(["Name", "Samples", title, "Reason", ""], snapshots.toReversed().map((one) => [
    make("span", {title: when(one.time)}, one.name), count(one.samples), target === "number" ? amount(one.mean_error) : percent(one.accuracy),
    one.reason, button("Restore", () => restore(one)),
  ]), "There is no snapshot yet."));
  draw("events", [history.events, status.rule_changes], () => [
    make("p", {class: "dim"}, `Changes of rule in the learner's life: ${status.rule_changes}.`),
    table(["Time", "Event", "Snapshot"], history.events.toReversed().map((one) => [when(one.time), one.kind, one.detail || null]), "Nothing has happened since the server started."),
  ]);
  draw("letters", history.dead_letters, () => table(["Time", "Cause", "Key", "Record"],
    history.dead_letters.map((one) => [when(one.time), one.cause, spelled(one.key), one.record]), "No record has been set aside."));
  if (status.running === false) return "Learning has stopped. The server's log has the cause.";
  if (status.problem) return `The replica answers from an older checkpoint: ${status.problem}`;
  return status.checkpoint_failures ? `${status.checkpoint_failures} checkpoints or snapshots have failed. The server's log has the cause.` : "";
}

async function refresh() {
  const main = document.querySelector("main");
  try {
    const found = [];
    for (const route of ["status", "classes", "snapshots", "history"]) found.push(await ask(route));
    say("alarm", show(...found));
    [answeredAt, main.hidden, main.inert, main.className, $("sign-in").hidden] = [Date.now(), false, false, "", true];
  } catch (error) {
    if (error.status === 401) {
      [main.hidden, $("sign-in").hidden, $("plan").textContent] = [true, false, ""];
      say("alarm", sessionStorage.getItem("token") ? "That token is wrong." : "");
      return;
    }
    const since = answeredAt ? ` What you see is from ${when(answeredAt / 1000)}.` : "";
    say("alarm", (error.status ? `The server answers ${error.status}: ${error.message}.` : "The server is down, or out of reach.") + since);
    [main.className, main.inert] = ["stale", true];
  }
}

async function predict(record) {
  for (const id of ["answer", "neighbours"]) $(id).replaceChildren();
  const {label, probabilities} = await ask("predict", record);
  const likeliest = Object.entries(probabilities).sort((a, b) => b[1] - a[1]).slice(0, 3);
  $("answer").append(
    label == null ? make("p", {}, "It has no answer yet.") : make("p", {}, "The answer is ", make("b", {}, spelled(label))),
    make("p", {class: "dim"}, likeliest.map(([name, share]) => `${name} ${percent(share)}`).join(" · ")));
  if (target === "text") return;
  const choose = (key) => { [chosenKey, $("key").value] = [key, spelled(key)]; $("label").focus(); };
  $("neighbours").append(table(["Neighbour's key", "Label", "Similarity", ""], (await ask("neighbours", record)).map((one) => [
    spelled(one.key), spelled(one.label), one.similarity.toFixed(2),
    one.key == null || $("correct").hidden ? "" : button("Relabel", () => choose(one.key)),
  ]), "No sample is stored."));
}

async function relabel() {
  const typed = $("key").value, known = (text) => labels.find((label) => spelled(label) === text) ?? text;
  const given = $("label").value.trim();
  const label = target === "labels" ? given.split(",").map((one) => one.trim()).filter(Boolean).map(known) : known(given);
  if (label === "") return "Type the right label.";
  const isNew = [label].flat().some((one) => !labels.includes(one)) ? " That brings a new class." : "";
  if (!await confirmed(`Give every sample with the key “${typed}” the label “${spelled(label)}”? Their old labels are lost.${isNew}`, "Relabel")) return "";
  // A typed key of digits may be a string or an integer.
  const keys = spelled(chosenKey) === typed ? [chosenKey] : [typed, ...(/^-?(0|[1-9]\d*)$/.test(typed) ? [parsed(typed)] : [])];
  for (const key of keys) {
    const {samples} = await ask("relabel", {key, label});
    if (samples) return `Relabelled ${samples} ${samples === 1 ? "sample" : "samples"}.`;
  }
  return `No stored sample has the key “${typed}”.`;
}

$("sign-in").addEventListener("submit", guarded(() => sessionStorage.setItem("token", $("token").value.trim())));
$("try").addEventListener("submit", guarded(() => {
  let x = $("sample").value;
  try { if (/^\s*[[{]/.test(x)) x = parsed(x); } catch { /* Then it is a text. */ }
  return predict({x});
}));
$("image").addEventListener("change", guarded(async () => {
  const reader = new FileReader();
  if (!$("image").files.length) return;
  await new Promise((resolve) => { reader.onloadend = resolve; reader.readAsDataURL($("image").files[0]); });
  await predict({image: reader.result});
}));
$("correct").addEventListener("submit", guarded(relabel));
$("snapshot").addEventListener("click", guarded(async () => `Took the snapshot ${(await ask("snapshots", {})).snapshot}.`));
$("yes").addEventListener("click", () => $("confirm").close("yes"));
$("no").addEventListener("click", () => $("confirm").close());
(async function poll() {
  if (!document.hidden || !answeredAt) await refresh();
  setTimeout(poll, POLL_MS);
})();
