// Showing a learner's state, and going back to a snapshot or over to a candidate.
"use strict";

const POLL_MS = 2000, MIN_SCORED = 30, SHOWN_LEARNERS = 100;
const FIRST_TARGETS = {class: "ok", labels: ["ok"], number: 3.5, text: "Paris"};
let answeredAt = null, learners = [], offered = "";

const score = (one) => target === "number" ? amount(one.mean_error) : percent(one.accuracy);

function figures(status, title) {
  const refused = Object.values(status.rejected).reduce((a, b) => a + b);
  const found = [["Samples learned", count(status.samples), status.classes ? `${count(status.classes)} ${status.classes === 1 ? "class" : "classes"}` : ""]];
  if (status.replica) {
    found.push(["Staleness", `${status.staleness.toFixed(0)} s`, "since it was known to be current"]);
  } else {
    found.push([title, score(status), `on ${count(status.scored)} recent samples`]);
    if (status.roc_auc != null) found.push(["ROC AUC", status.roc_auc.toFixed(3), `average precision ${status.average_precision.toFixed(3)}`]);
    found.push(["Queue", count(status.queued), `of ${count(status.queue_size)}; ${count(status.pending)} wait to be joined`]);
  }
  found.push(["FLOPs spent", status.flop_budget ? percent(status.flops / status.flop_budget) : "–", "of the budget so far"]);
  const room = status.stored < status.slots ? `with room for ${count(status.slots)}` : "and new ones take the place of old ones";
  found.push(["Samples stored", count(status.stored), status.slots && status.byte_budget ? `${room}, in ${bytes(status.byte_budget)}` : ""]);
  found.push(["Refused", count(refused), "records and requests"]);
  return found.map(([name, value, note]) => make("div", {}, make("dt", {}, name), make("dd", {}, value), make("dd", {class: "dim"}, note)));
}

function classes(rows, marked, mayForget) {
  const isMarked = (row) => marked.some((label) => spelled(label) === spelled(row.label));
  const missed = (row) => row.scored * (1 - (row.recall ?? 1)) + 1e9 * isMarked(row);
  const shown = (share, row) => share < 0.5 && share != null && row.scored > 4 ? make("span", {class: "bad"}, percent(share)) : percent(share);
  const sorted = rows.toSorted((a, b) => missed(b) - missed(a));
  return table(["Label", "Samples", "Stored", "Scored", "Precision", "Recall", "Most often taken for", ""], sorted.map((row) => [
    make("span", {class: isMarked(row) ? "prose bad" : "prose"}, spelled(row.label)), count(row.count), count(row.stored), count(row.scored), shown(row.precision, row), shown(row.recall, row),
    row.confusions ? prose(`${spelled(row.confused_with)} (${row.confusions})`) : null, mayForget ? button("Forget", () => forgetClass(row.label)) : "",
  ]), "There is no class yet.", (n) => isMarked(sorted[n]));
}

async function restore(snapshot) {
  const question = `Go back to ${when(snapshot.time)}, with ${count(snapshot.samples)} samples? All that was learned since is undone. ` +
    "A new snapshot keeps the present learner, and what was forgotten stays forgotten.";
  if (!await confirmed(question, "Restore", "Restoring.")) return "";
  await ask("rollback", {snapshot: snapshot.name});
  await askAgain();
  return `Restored the snapshot of ${when(snapshot.time)}. To undo that, restore the newest one.`;
}

function trouble(status, snapshots) {
  const found = status.warnings.map((text) => make("p", {}, make("span", {class: "bad"}, "Warning: "), `${text}.`));
  if (status.missing_columns.length) found.push(make("p", {}, make("span", {class: "bad"}, "Warning: "), `these columns have stopped coming: ${status.missing_columns.join(", ")}.`));
  if (!status.alarm) return found;
  const {labels, time, samples, snapshot} = status.alarm, before = snapshots.find((one) => one.name === snapshot);
  const what = labels.length ? `The labels of ${labels.map((label) => `“${spelled(label)}”`).join(" and ")} have` : "The targets have";
  return [
    make("p", {}, make("span", {class: "bad"}, `Alarm at ${when(time)}: `), `${what} suddenly changed, from sample ${count(samples + 1)} on. If that is a fault, the learner has learned it, and its recent score is no guide.`),
    before ? make("p", {}, `The last snapshot from before is that of ${when(before.time)}, with ${count(before.samples)} samples. `, button("Restore it", () => restore(before)))
      : make("p", {}, "No snapshot is from before that. Relabel or forget those samples by their keys."),
    ...found,
  ];
}

function comparison(found, title) {
  const format = target === "number" ? amount : percent, gain = (n) => signed(n, target === "number" ? amount : (share) => `${(100 * share).toFixed(1)} points`);
  const verdict = found.low > 0 ? "It is better." : found.high < 0 ? "It is worse." : "Neither is shown to be better.";
  const promote = async () => {
    if (!await confirmed("Let the candidate answer from now on? A snapshot keeps the present learner.", "Promote", "Promoting.")) return "";
    await ask("candidate/promote", {});
    await askAgain();
    return "The candidate has taken over. To undo that, restore the newest snapshot.";
  };
  const drop = async () => await confirmed("Erase the candidate?", "Drop", "Dropping it.") ? ask("candidate", {}, "DELETE").then(() => "Dropped the candidate.") : "";
  return [
    make("p", {class: "dim"}, found.plan),
    make("p", {}, found.difference == null ? "It has not been compared yet." :
      `${title} on ${count(found.samples)} samples that neither had seen: ${format(found.candidate)}, against ${format(found.live)}. Its gain is ${gain(found.difference)}, from ${gain(found.low)} to ${gain(found.high)}. ${verdict}`),
    make("p", found.problem ? {class: "bad"} : {}, found.problem ? `It has failed: ${found.problem}` :
      `It lacks ${count(found.lacking)} of the live learner's samples${found.owed ? `, and is still being taught ${count(found.owed)} of them` : ""}.`),
    make("p", {}, found.promotable ? button("Promote", promote) : "It can be promoted once it is shown to be no worse.", " ", button("Drop", drop)),
  ];
}

function showLearners() {
  const wanted = $("filter").value.toLowerCase();
  const found = learners.filter((one) => one.name.toLowerCase().includes(wanted)).toSorted((a, b) => Boolean(b.problem) - Boolean(a.problem));
  $("learners-section").hidden = !learners.length && chosenName() == null;
  draw("learners", [found.length, found.slice(0, SHOWN_LEARNERS)], () => [
    table(["Name", "Samples", "In memory", "Problem"], found.slice(0, SHOWN_LEARNERS).map((one) => [
      make("a", {class: "prose", href: `#${new URLSearchParams({learner: one.name})}`}, one.name), count(one.samples), one.open ? "Yes" : "No", prose(one.problem),
    ]), "No learner has that name.", (n) => found[n].problem),
    make("p", {class: "dim"}, found.length > SHOWN_LEARNERS ? `These are the first ${SHOWN_LEARNERS} of ${count(found.length)}.` : ""),
  ]);
}

function firstCommand() {
  const record = {x: target === "text" ? "What is the capital of France?" : {amount: 12.5, country: "fr"}, y: FIRST_TARGETS[target]};
  const token = sessionStorage.getItem("token") ? ' -H "Authorization: Bearer $STREAMCL_TOKEN"' : "";
  return `curl '${new URL(`${prefix()}learn`, location).href.replaceAll("'", "%27")}'${token} -d '${JSON.stringify(record)}'`;
}

function offer(example) {
  const text = example ? JSON.stringify(example) : "";
  if ($("sample").value === offered && document.activeElement !== $("sample")) $("sample").value = offered = text;
  $("sample").placeholder = text || "A text, or a record as JSON";
}

function show(status, rows, snapshots, history, candidate) {
  [target, labels] = [history.target, rows.map((row) => row.label)];
  const title = {number: "Mean absolute error", labels: "Mean F1", text: "ROUGE-L"}[target] ?? "Accuracy";
  $("plan").textContent = `${status.replica ? "A read-only replica of " : ""}${status.samples ? status.plan : "a learner that waits for its first sample"}`;
  $("score-title").textContent = title;
  $("zone").textContent = `All times are in the zone ${Intl.DateTimeFormat().resolvedOptions().timeZone}.`;
  $("hint").textContent = target === "labels" ? "Commas divide labels. Put a new one that has a comma in double quotes." : "";
  $("label").placeholder = target === "number" ? "Right value" : "Right label";
  for (const part of document.querySelectorAll(".owner")) part.hidden = Boolean(status.replica);
  $("loss-section").hidden = target !== "class";
  $("classes-section").hidden = !["class", "labels"].includes(target);
  [$("empty").hidden, $("candidate-section").hidden] = [Boolean(status.samples || status.replica), !candidate];
  offer(history.example);
  draw("command", firstCommand(), firstCommand);
  draw("trouble", [status.alarm, status.warnings, status.missing_columns, snapshots], () => trouble(status, snapshots));
  $("trouble").hidden = !$("trouble").childElementCount;
  draw("candidate", candidate, () => candidate ? comparison(candidate, title) : "");
  draw("figures", status, () => figures(status, title));
  draw("score", history, () => target === "number" ? chart(history, "score", amount) : chart(history, "score", (v) => `${(100 * v).toFixed(0)}%`, 1));
  draw("loss", history, () => chart(history, "log_loss", amount));
  draw("classes", [rows, status.alarm], () => classes(rows, status.alarm?.labels ?? [], !status.replica));
  draw("labels", labels, () => labels.map((label) => make("option", {value: spelled(label)})));
  const newest = snapshots.toReversed();
  draw("snapshots", [snapshots, status.alarm], () => table(["Time", "Samples", title, "Reason", ""], newest.map((one) => [
    make("span", {title: one.name}, when(one.time)), count(one.samples), one.scored >= MIN_SCORED ? score(one) : null, one.reason, button("Restore", () => restore(one)),
  ]), "There is no snapshot yet.", (n) => newest[n].name === status.alarm?.snapshot));
  draw("events", [history.events, status.rule_changes], () => [
    make("p", {class: "dim"}, `Changes of rule in the learner's life: ${status.rule_changes}.`),
    table(["Time", "Event"], history.events.toReversed().map((one) => [when(one.time), one.kind]), "Nothing has happened since it was opened."),
  ]);
  draw("letters", history.dead_letters, () => table(["Time", "Cause", "Key", "Record"],
    history.dead_letters.map((one) => [when(one.time), ...[one.cause, spelled(one.key), one.record].map(prose)]), "No record has been set aside."));
  if (status.running === false) return "Learning has stopped. The server's log has the cause.";
  if (status.problem) return `The replica answers from an older checkpoint: ${status.problem}`;
  if (status.owner_running === false) return "The server that owns this folder is not running, so this replica learns nothing new.";
  return status.checkpoint_failures ? `${status.checkpoint_failures} checkpoints or snapshots have failed. The server's log has the cause.` : "";
}

async function refresh() {
  const main = document.querySelector("main"), name = chosenName();
  $("name").textContent = name == null ? "" : `: ${name}`;
  try {
    const found = [];
    for (const route of ["status", "classes", "snapshots", "history"]) found.push(await ask(route));
    found.push(found[0].has_candidate ? await ask("candidate").catch(() => null) : null);
    learners = await ask("learners");
    if (name !== chosenName()) return;
    showLearners();
    say("alarm", show(...found));
    [answeredAt, main.hidden, main.inert, main.className, $("sign-in").hidden] = [Date.now(), false, false, "", true];
  } catch (error) {
    if (error.status === 401) {
      [main.hidden, $("sign-in").hidden, $("plan").textContent] = [true, false, ""];
      say("alarm", sessionStorage.getItem("token") ? "That token is wrong." : "");
      return;
    }
    if (error.status === 404 && name != null) {
      location.hash = "";
      return say("notice", `There is no learner “${name}”.`);
    }
    const since = answeredAt ? ` What you see is from ${when(answeredAt / 1000)}.` : "";
    say("alarm", (error.status ? `The server answers ${error.status}: ${error.message}.` : "The server is down, or out of reach.") + since);
    if (!error.status && !isBusy) say("notice", "");
    [main.className, main.inert] = ["stale", !error.status];
  }
}

$("sign-in").addEventListener("submit", guarded(() => sessionStorage.setItem("token", $("token").value.trim())));
$("snapshot").addEventListener("click", guarded(() => ask("snapshots", {}).then(() => "Took the snapshot."), "Taking a snapshot…"));
$("filter").addEventListener("input", showLearners);
$("yes").addEventListener("click", () => $("confirm").close("yes"));
$("no").addEventListener("click", () => $("confirm").close());
addEventListener("hashchange", () => {
  // Until the new learner is on show, a click would act on it by the old one's rows.
  [document.querySelector("main").inert, tried, $("sample").value, $("key").value, offered] = [true, null, "", "", ""];
  drawn.clear();
  clearAnswer();
  refresh();
});
(async function poll() {
  if (!document.hidden || !answeredAt) await refresh();
  setTimeout(poll, POLL_MS);
})();
