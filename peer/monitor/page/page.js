// Keeps the page up to date. Whatever peers say is set as text, and never parsed as HTML.
import { drawCharts } from "./charts.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;
const COPIED_MS = 2000;
const SHOWN_CONTRIBUTORS = 100;
const SHOWN_MATCHES = 10;
const $ = (selector) => document.querySelector(selector);
const buttons = document.querySelectorAll("nav button");
const dark = matchMedia("(prefers-color-scheme: dark)");

let status = null;
let view = { rounds: 0 }; // the last so many rounds (0: all), or those from first to last
let drawn = null;
let pinned = null; // the id of the reader's own peer. null: not yet read from the browser's storage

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

function nameCell({ name, id }, tag = "td") {
  return element(tag, "name", element("bdi", "", name), name === id ? "" : element("span", "quiet", id));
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
    labelled("#", element("td", "number quiet", at + 1)),
    nameCell(contributor),
    labelled("tokens", element("td", "number", contributor.tokens)),
    element("td", "number", contributor.share),
    contributor.online ? element("td", "good", "online") : element("td", "quiet", "offline"),
  );
}

// All who have contributed or are online, each with what is known of it.
function everyone() {
  const all = new Map(status.contributors.map((each, at) => [each.peer_id, { ...each, rank: at + 1 }]));
  for (const { peer_id, name, id, now, standing } of status.peers) {
    all.set(peer_id, { ...all.get(peer_id), peer_id, name, id, now, standing: standing.text });
  }
  return all;
}

function peerCard(peer) {
  const button = element("button", "", peer.peer_id === pinned ? "Unpin" : "Pin");
  button.onclick = () => pin(peer.peer_id === pinned ? "" : peer.peer_id);
  const lines = [nameCell(peer, "div"), element("p", "quiet", peer.peer_id), element("p", "")];
  lines[2].dataset.about = peer.peer_id;
  return element("div", "card", element("div", "", ...lines), button);
}

function about({ rank, tokens, share, now, standing }) {
  const credit = rank ? `Number ${rank}, with ${tokens} tokens (${share}).` : "No tokens are listed for it.";
  return `${credit} ${now ? `Online: ${now.text}${standing ? `, ${standing}` : ""}.` : "Offline."}`;
}

function showOwnPeer() {
  const all = everyone(), wanted = $("#search").value.trim().toLowerCase();
  const matches = ({ name, peer_id }) => `${name} ${peer_id}`.toLowerCase().includes(wanted);
  const isExact = ({ name, id }) => [name.toLowerCase(), id.toLowerCase()].includes(wanted);
  const found = wanted ? [...all.values()].filter(matches).sort((a, b) => isExact(b) - isExact(a)) : [];
  const own = pinned ? [all.get(pinned) ?? { peer_id: pinned, name: "Your peer", id: "" }] : [];
  // A card's figures change in place, so that its button stays under the reader's finger.
  const card = ({ peer_id, name, id }) => ({ peer_id, name, id, pinned });
  fill("#pinned", own.map(card), each(peerCard));
  fill("#found", found.slice(0, SHOWN_MATCHES).map(card), each(peerCard));
  for (const line of document.querySelectorAll("[data-about]")) line.textContent = about(all.get(line.dataset.about) ?? {});
  let hint = pinned ? "" : "Pin it, and this browser shows it here and at the top of the chart of who took part.";
  if (wanted && !found.length) hint = "No peer that is listed has that name or id.";
  if (found.length > SHOWN_MATCHES) hint = `These are ${SHOWN_MATCHES} of ${found.length}. Type more of the name, or the id.`;
  fill("#found-hint", hint);
}

// A browser may forbid storage. The pin then lasts until the page is closed.
function stored(use) {
  try {
    return use(localStorage, `pinned ${status.run_id}`);
  } catch {
    return null;
  }
}

function pin(peer) {
  pinned = peer;
  stored((storage, key) => storage.setItem(key, peer));
  $("#search").value = "";
  showOwnPeer();
  showCharts();
}

async function showRound() {
  const number = $("#round").value.replace(/[\s,.'’](?=\d{3}\b)/g, "").trim(); // as in 9,999
  const failed = (text) => ({ text, members: [] });
  const { text, members } = /^\d{1,15}$/.test(number)
    ? await get(`round.json?round=${number}`).catch(() => failed("This page has lost peer.status. Try again."))
    : failed("Give the round as a whole number.");
  const member = ({ name, peer_id }) => element("li", "name", element("bdi", "", name), element("code", "", peer_id));
  fill("#round-text", text);
  fill("#members", members, each(member));
}

async function copy() {
  getSelection().selectAllChildren($("#join"));
  // The clipboard's own interface is missing where the page is served to other machines.
  const written = navigator.clipboard?.writeText(status.join).then(() => true, () => false);
  fill("#copy", (await written) || document.execCommand("copy") ? "Copied" : "Selected");
  setTimeout(() => fill("#copy", "Copy"), COPIED_MS);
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
  fill("#contributors tbody", status.contributors.slice(0, SHOWN_CONTRIBUTORS), each(contributorRow));
  const more = status.contributors.length - SHOWN_CONTRIBUTORS;
  fill("#more-contributors", more > 0 ? `“Find your peer” also searches the other ${more}.` : "");
  pinned ??= stored((storage, key) => storage.getItem(key)) ?? "";
  showOwnPeer();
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
  const path = `charts.json?first=${first}&last=${view.last ?? ""}&pinned=${encodeURIComponent(pinned)}`;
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
  fill("#lane-names", charts.lanes.map((lane) => [lane.pinned ? "pinned" : "", lane.name]), each((lane) => element("div", ...lane)));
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
$("#copy").onclick = copy;
$("#search").oninput = () => status && showOwnPeer();
$("#round-form").onsubmit = (event) => {
  event.preventDefault();
  showRound();
};
poll();
