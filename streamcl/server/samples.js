// Trying a sample, and correcting or forgetting stored ones.
"use strict";

const SHOWN_PARTS = 8, SHOWN_CHARACTERS = 300;
let target = "class", labels = [], chosenKey, tried = null;

function shownInput(x) {
  if (typeof x === "string" && /^data:image\/png;base64,[\w+/=]+$/.test(x)) return make("img", {src: x, alt: "Its picture"});
  const text = typeof x === "string" || x == null ? x : JSON.stringify(x, (_, value) => typeof value === "number" ? Number(value.toPrecision(6)) : value, 1).replace(/\n */g, " ");
  return prose(text?.length > SHOWN_CHARACTERS ? `${text.slice(0, SHOWN_CHARACTERS)}…` : text);
}

function clearAnswer() {
  for (const id of ["answer", "explanation", "neighbours"]) $(id).replaceChildren();
}

async function predict(record) {
  clearAnswer();
  tried = null;
  const {label, probabilities} = await ask("predict", record);
  tried = record;
  const likeliest = Object.entries(probabilities).sort((a, b) => b[1] - a[1]).slice(0, 3);
  const shown = (y) => target === "number" ? amount(y) : spelled(y);
  $("answer").append(
    label == null ? make("p", {}, "It has no answer yet.") : make("p", {}, "The answer is ", make("b", {}, shown(label))),
    make("p", {class: "dim"}, likeliest.map(([name, share]) => `${name} ${percent(share)}`).join(" · ")));
  if (target === "text" || label == null) return;
  const choose = (key) => { [chosenKey, $("key").value] = [key, spelled(key)]; $("label").focus(); };
  $("neighbours").append(table(["Neighbour", "Key", target === "number" ? "Value" : "Label", "Similarity", ""], (await ask("neighbours?shown=true", record)).map((one) => [
    shownInput(one.x), prose(spelled(one.key)), prose(shown(one.label)), one.similarity.toFixed(2),
    one.key == null || $("correct").hidden ? "" : button("Correct", () => choose(one.key)),
  ]), "No sample is stored."));
  if (record.image) return;
  const {explanation} = await ask("predict?explain=true", record).catch(() => ({explanation: {}}));
  const parts = Object.entries(explanation).sort((a, b) => Math.abs(b[1]) - Math.abs(a[1])).slice(0, SHOWN_PARTS);
  const format = target === "number" ? amount : (n) => n.toFixed(2);
  if (parts.length) $("explanation").append(table(["Why", target === "number" ? "Contribution" : "Contribution, in log-odds"], parts.map(([name, part]) => [prose(name), signed(part, format)])));
}

// What was on show is out of date after any change.
const askAgain = () => tried ? predict(tried).catch(clearAnswer) : clearAnswer();

async function tryTheSample() {
  if ($("image").files.length) {
    const reader = new FileReader();
    await new Promise((resolve) => { reader.onloadend = resolve; reader.readAsDataURL($("image").files[0]); });
    return predict({image: reader.result});
  }
  let x = $("sample").value;
  if (!x.trim()) return "Type a sample, or choose an image.";
  try { if (/^\s*[[{]/.test(x)) x = parsed(x); } catch { /* Then it is a text. */ }
  return predict({x});
}

const isInteger = (text) => /^-?(0|[1-9]\d*)$/.test(text);

// A new label takes the type of the known ones.
function asLabel(text) {
  const known = labels.find((label) => spelled(label) === text);
  if (known !== undefined) return known;
  if (labels.length && !labels.some((label) => typeof label === "string")) {
    if (isInteger(text) || ["true", "false"].includes(text)) return parsed(text);
  }
  return text;
}

// Commas divide tags, unless they are inside a known one or between quotes.
function asTags(text) {
  const pieces = text.match(/\s*"[^"]*"\s*|[^,]+/g) ?? [], tags = [];
  while (pieces.length) {
    const joined = (n) => pieces.slice(0, n).join(",").trim();
    let taken = pieces.length;
    while (taken > 1 && !labels.some((label) => spelled(label) === joined(taken))) taken--;
    tags.push(joined(taken).replace(/^"(.*)"$/, "$1"));
    pieces.splice(0, taken);
  }
  return tags.filter(Boolean).map(asLabel);
}

// A typed key of digits may be a string or an integer.
async function byKey(route, body) {
  const typed = $("key").value;
  for (const key of spelled(chosenKey) === typed ? [chosenKey] : [typed, ...(isInteger(typed) ? [parsed(typed)] : [])]) {
    const {samples} = await ask(route, body(key));
    if (samples) return askAgain()?.then(() => samples) ?? samples;
  }
  throw new Error(`no stored sample has the key “${typed}”.`);
}

const someSamples = (n) => `${count(n)} ${n === 1 ? "sample" : "samples"}`;

async function relabel() {
  const given = $("label").value.trim();
  if (!given && target !== "labels") return "Type the right label.";
  const label = {labels: asTags, number: Number, text: String, class: asLabel}[target](given);
  if (target === "number" && !Number.isFinite(label)) return "Type a number, such as 12.5.";
  const isNew = ["class", "labels"].includes(target) && [label].flat().some((one) => !labels.some((known) => spelled(known) === spelled(one)));
  const quoted = [label].flat().map((one) => `“${spelled(one)}”`).join(" and ") || "“no label”";
  const question = `Give every sample with the key “${$("key").value}” the label ${quoted}? Their old labels are lost.${isNew ? " That brings a new class." : ""}`;
  if (await confirmed(question, "Relabel", "Relabelling.")) return `Relabelled ${someSamples(await byKey("relabel", (key) => ({key, label})))}.`;
}

async function forgetSample() {
  if (!$("key").reportValidity()) return;
  const question = `Forget every sample with the key “${$("key").value}”? It is erased from the snapshots too, and cannot be brought back.`;
  if (await confirmed(question, "Forget", "Forgetting.")) return `Forgot ${someSamples(await byKey("forget", (key) => ({keys: [key]})))}.`;
}

async function forgetClass(label) {
  const question = `Forget the class “${spelled(label)}”? It is erased from the snapshots too, and cannot be brought back.`;
  if (!await confirmed(question, "Forget", "Forgetting.")) return;
  const {samples} = await ask("forget", {label});
  await askAgain();
  return `Forgot the class “${spelled(label)}”, which ${someSamples(samples)} had.`;
}

$("try").addEventListener("submit", guarded(tryTheSample));
$("image").addEventListener("change", guarded(() => $("image").files.length ? tryTheSample() : ""));
$("sample").addEventListener("input", () => { $("image").value = ""; });
$("correct").addEventListener("submit", guarded(relabel));
$("forget").addEventListener("click", guarded(forgetSample));
