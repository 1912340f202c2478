// Creating elements and formatting numbers. Text only ever becomes a text node.

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(3).filter(Boolean);

function dress(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value != null) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

const el = (tag, attributes = {}, ...children) => dress(document.createElement(tag), attributes, children);
const span = (classes, ...children) => el("span", { class: classes }, ...children);
const svg = (tag, attributes, ...children) =>
  dress(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const note = (text) => el("p", { class: "note" }, text);

// What has not changed is left alone, and focus stays on whatever has the same data-key.
function fill(parent, ...children) {
  const fresh = [...el("div", {}, ...children).childNodes];
  const old = parent.childNodes;
  if (fresh.length === old.length && fresh.every((node, at) => node.isEqualNode(old[at]))) return;
  const key = parent.contains(document.activeElement) && document.activeElement.dataset.key;
  parent.replaceChildren(...fresh);
  if (key) parent.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}

const count = new Intl.NumberFormat("en").format;
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const dollars = (amount) => (amount > 0 && amount < 0.005 ? "<$0.01" : `$${amount.toFixed(2)}`);
const percent = (part) => `${(100 * part).toFixed(2)}%`;

function clock(seconds) {
  const whole = Math.max(0, Math.floor(seconds));
  const two = (number) => String(number % 60).padStart(2, "0");
  const minutes = Math.floor(whole / 60);
  return `${minutes < 60 ? minutes : `${Math.floor(minutes / 60)}:${two(minutes)}`}:${two(whole)}`;
}

function cost(usage) {
  const tokens = usage.input_tokens + usage.output_tokens;
  const amount = usage.cost_usd != null ? dollars(usage.cost_usd) : tokens ? `${compact(tokens)} tok` : "";
  return usage.estimated ? `~${amount}` : amount;
}

const lineCounts = (added, removed) => [span("plus", `+${count(added)}`), " ", span("minus", `−${count(removed)}`)];

// Each mark has its own shape, so that none depends on colour.
const MARKS = {
  ok: "M4.8 8.3l2.2 2.2 4.2-4.8",
  failed: "M5.5 5.5l5 5m0-5l-5 5",
  halted: "M5 8h6",
  dropped: "M5.5 10.5l5-5",
  declined: "M5.8 5.8l4.4 4.4m0-4.4l-4.4 4.4",
  blocked: "M8 4.5v4m0 2.9v.1",
  flagged: "M6 11.5v-7l4.5 2.2L6 8.8",
  running: "M8 2a6 6 0 0 1 6 6",
  queued: "",
};
const RUN_TONES = { running: "running", done: "ok", failed: "failed", paused: "blocked" };
const runTone = (status) => RUN_TONES[status] ?? "halted";
const mark = (tone, label = tone) =>
  svg("svg", { class: `mark ${tone}`, viewBox: "0 0 16 16", role: "img", "aria-label": label },
    svg("circle", { cx: 8, cy: 8, r: 6 }), svg("path", { d: MARKS[tone] }));

let toastTimer;
function toast(text) {
  Object.assign(byId("toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => (byId("toast").hidden = true), 4000 + 40 * text.length);
}
byId("toast").addEventListener("click", () => (byId("toast").hidden = true));
