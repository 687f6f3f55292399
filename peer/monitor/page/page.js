// Keeps the page up to date. Whatever peers say is set as text, and never parsed as HTML.
import { drawCharts } from "./charts.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const $ = (selector) => document.querySelector(selector);
const buttons = document.querySelectorAll("nav button");
const dark = matchMedia("(prefers-color-scheme: dark)");

let status = null;
let view = { rounds: 0 }; // the last so many rounds (0: all), or those from first to last
let drawn = null;

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function labelled(label, cell) {
  cell.dataset.label = label;
  return cell;
}

// Only what has changed is replaced, so that a selection lasts.
const shown = new Map();
function fill(selector, data, render = (text) => [text]) {
  const key = JSON.stringify(data);
  if (shown.get(selector) !== key) {
    shown.set(selector, key);
    $(selector).replaceChildren(...render(data));
  }
}
const each = (render) => (items) => items.map(render);
const toned = (line) => [element("span", line.tone, line.text)];

function nameCell({ name, id }) {
  return element("td", "name", element("bdi", "", name), name === id ? "" : element("span", "quiet", id));
}

function peerRow(peer) {
  return element(
    "tr", "",
    nameCell(peer),
    element("td", peer.now.tone, peer.now.text),
    labelled("device", element("td", "", peer.device)),
    labelled("tokens/s", element("td", "number", peer.speed)),
    labelled("reachable", element("td", "", peer.reachable)),
    labelled("model", element("td", peer.model.tone, peer.model.text)),
    ...(peer.standing.text ? [labelled("standing", element("td", peer.standing.tone, peer.standing.text))] : []),
  );
}

function contributorRow(contributor, at) {
  return element(
    "tr", "",
    element("td", "number quiet", at + 1),
    nameCell(contributor),
    element("td", "number", contributor.tokens),
    element("td", "number", contributor.share),
    contributor.online ? element("td", "good", "online") : element("td", "quiet", "offline"),
  );
}

function fact({ label, value, detail }) {
  return element("div", "", element("dt", "", label), element("dd", "value", value), element("dd", "quiet", detail));
}

function showStatus() {
  document.title = `${status.name} · diloco-peer`;
  fill("#name", status.name);
  fill("#run-id", status.run_id);
  fill("#facts", status.facts, each(fact));
  $("#progress").value = status.progress ?? 0;
  $("#progress").style.visibility = status.progress === null ? "hidden" : "";
  fill("#now", status.now, toned);
  fill("#branch-change", status.branch_change);
  fill("#hashes", status.hashes, toned);
  fill("#online", status.lost ? "not known" : status.peers.length);
  $("#peers").hidden = !status.peers.length;
  $("#standing").hidden = !status.peers.some((peer) => peer.standing.text);
  fill("#peers tbody", status.peers, each(peerRow));
  fill("#contributors tbody", status.contributors, each(contributorRow));
  fill("#samples-title", status.samples_title || "Samples");
  fill("#samples-hint", status.samples.length
    ? "The prompt is in bold."
    : "None so far. A run that sets eval.prompts shows here what the model makes of them.");
  fill("#samples", status.samples, each(([prompt, text]) => element("pre", "", element("b", "", prompt), text)));
  fill("#join-hint", status.join_hint);
  fill("#join", status.join ?? "");
  $("#join-box").hidden = !status.join;
}

function showLost(why) {
  fill("#lost", why ?? "");
  $("#lost").hidden = !why;
}

async function get(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (!response.ok) throw new Error(response.statusText);
  return response.json();
}

async function showCharts() {
  const first = view.first ?? (view.rounds ? Math.max(status.round - view.rounds + 1, 0) : 0);
  const path = `charts.json?first=${first}&last=${view.last ?? ""}`;
  const key = JSON.stringify([path, status.history, dark.matches]);
  if (key === drawn) return;
  drawn = key;
  const charts = await get(path).catch(() => null);
  if (!charts) drawn = null;
  if (key !== drawn) return;
  const points = charts.width > 1 ? `Each point stands for ${charts.width} rounds. ` : "";
  fill("#detail", points + (matchMedia("(pointer: fine)").matches ? "Drag across a chart to zoom in." : ""));
  $("#no-loss").hidden = [...charts.train_loss, ...charts.val_loss].some((loss) => loss !== null);
  fill("#more-lanes", charts.more_lanes ? `${charts.more_lanes} smaller contributors are left out here.` : "");
  fill("#lane-names", charts.lanes.map((lane) => lane.name), each((name) => element("div", "", name)));
  await drawCharts(charts, (first, last) => choose({ first, last }));
  document.body.dataset.drawn = charts.rounds.length;
}

function choose(chosen) {
  view = chosen;
  for (const button of buttons) button.ariaPressed = Number(button.dataset.rounds) === view.rounds;
  if (status) showCharts();
}

async function refresh() {
  try {
    status = await get("status.json");
  } catch {
    const lost = "This page has lost peer.status, which serves it. Start that again, and the page will go on.";
    showLost(lost);
    if (status) {
      status = { ...status, ...status.unanswered, lost };
      showStatus();
    }
    return;
  }
  showLost(status.lost);
  showStatus();
  await showCharts();
}

async function poll() {
  try {
    if (!document.hidden || !status) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

for (const button of buttons) button.onclick = () => choose({ rounds: Number(button.dataset.rounds) });
$("#copy").onclick = () => {
  getSelection().selectAllChildren($("#join"));
  // The clipboard's own interface is missing where the page is served to other machines.
  if (navigator.clipboard) navigator.clipboard.writeText(status.join).catch(() => {});
  else document.execCommand("copy");
};
poll();
