// The tree of agents, with the timeline beside it. Only visible rows are rendered.

const ROW = 28;
const SPARE_ROWS = 4;
const QUIET_SECONDS = 30;
const PHASES = {
  queued: "Queued", preparing: "Preparing", working: "Working", waiting: "Waiting", checking: "Checking",
  landing: "Landing",
};
const tree = byId("tree");
// The counts and the filter share these tests, so they cannot disagree.
const GROUPS = new Map([...TONES.map((tone) => [tone, (agent) => agent.tone === tone]), ["flagged", (agent) => agent.flags > 0]]);
let shown = [];

function drawCounts(wanted) {
  const agents = [...run.agents.values()];
  fill(byId("counts"),
    [...GROUPS].map(([name, test]) => [name, agents.filter(test).length]).map(([name, size]) =>
      size > 0 && el("button", {
        "data-key": name, "aria-pressed": name === wanted, onclick: () => go({ filter: name === wanted ? null : name }),
      }, span("", mark(name, "")), `${count(size)} ${name}`)),
    run.head.agents > agents.length && record && span("", `this file holds the first ${count(agents.length)}`));
}

function arrange() {
  const below = Map.groupBy(run.agents.values(), (agent) => agent.parent);
  const wanted = byId("filter").value.trim().toLowerCase();
  const matches = GROUPS.get(wanted) ?? ((agent) =>
    `${agent.name} ${agent.nickname} ${agent.node} ${agent.status} ${agent.words}`.toLowerCase().includes(wanted));
  drawCounts(wanted);
  shown = [];
  const visit = (parent, depth) =>
    below.get(parent)?.forEach((agent, place, siblings) => {
      const forks = below.has(agent.id);
      const open = forks && (Boolean(wanted) || !run.folded.has(agent.id));
      const size = shown.push({ agent, depth, forks, open, place, siblings: siblings.length, matches: matches(agent) });
      if (open) visit(agent.id, depth + 1);
      if (wanted && shown.length === size && !matches(agent)) shown.pop();
    });
  visit(null, 0);
  byId("rows").style.height = `${Math.max(shown.length, 2) * ROW}px`;
}

function drawTree() {
  const { end, step, ticks } = axis();
  const time = now();
  const rows = byId("rows");
  rows.style.setProperty("--tick", percent(step / end));
  const first = Math.max(0, Math.floor(tree.scrollTop / ROW) - SPARE_ROWS);
  const inSight = shown.slice(first, first + Math.ceil(tree.clientHeight / ROW) + 2 * SPARE_ROWS);
  const old = new Map([...rows.children].map((row) => [row.id, row]));
  inSight.forEach((entry, at) => {
    const id = `agent-${entry.agent.id}`;
    const row = old.get(id) ?? el("div", { id, class: "line", role: "treeitem" }, [1, 2, 3, 4, 5, 6].map(() => span()));
    old.delete(id);
    drawRow(row, entry, first + at, time, end);
  });
  for (const row of old.values()) row.remove();
  if (!shown.length) rows.append(note(run.agents.size ? "No agent matches." : "No agents yet."));
  if (chosen()) tree.setAttribute("aria-activedescendant", `agent-${chosen().id}`);
  else tree.removeAttribute("aria-activedescendant");
  fill(byId("axis"), ticks.map((tick) => el("span", { style: { left: percent(tick / end) } }, clock(tick))));
}

function drawRow(row, { agent, depth, forks, open, place, siblings, matches }, at, time, end) {
  const parts = stretches(agent, time);
  const busy = parts.reduce((sum, part) => sum + (part.phase === "queued" ? 0 : part.to - part.from), 0);
  const quiet = agent.phase === "working" && time - agent.activeAt >= QUIET_SECONDS;
  const words = (quiet ? `quiet for ${clock(time - agent.activeAt)}: ` : "") + agent.words;
  const bar = ({ from, to, phase }) =>
    el("i", {
      class: phase, title: `${phase}, ${clock(from)} to ${clock(to)}`,
      style: { left: percent(from / end), width: percent((to - from) / end) },
    });
  const cells = {
    name: [
      el("span", { class: forks ? "twist" : "indent", style: { marginLeft: `${depth * 18}px` } }, forks && "›"),
      mark(agent.tone), el("b", { title: `${agent.name} (${agent.nickname})` }, agent.name),
    ],
    [`words ${agent.tone}`]: [
      Boolean(agent.node) && span("chip", agent.node),
      agent.flags > 0 && span("chip blocked", plural(agent.flags, "flag")), el("span", { title: words }, words),
    ],
    "figure change": agent.change[0] > 0 && lineCounts(...agent.change.slice(1)),
    "figure cost": cost(agent.usage),
    "figure time": busy > 0 && clock(busy),
    track: [parts.map(bar), run.head.resumes.map((when) => el("u", { style: { left: percent(when / end) } }))],
  };
  Object.entries(cells).forEach(([classes, content], column) => {
    row.children[column].className = classes;
    fill(row.children[column], content);
  });
  dress(row, {
    "data-agent": agent.id, "aria-level": depth + 1, "aria-posinset": place + 1, "aria-setsize": siblings,
    "aria-selected": agent === chosen(), class: matches ? "line" : "line context", style: { top: `${at * ROW}px` },
  }, []);
  row.ariaExpanded = forks ? String(open) : null;
  if (!row.isConnected) {
    const next = [...byId("rows").children].find((other) => parseInt(other.style.top) > at * ROW);
    byId("rows").insertBefore(row, next ?? null);
  }
}

const select = (agent, replace) => go({ agent, file: null, tab: agent && address().agent && address().tab }, replace);

function revealChosen() {
  for (let above = chosen()?.parent; above; above = run.agents.get(above)?.parent) run.folded.delete(above);
  arrange();
  drawTree(); // The list has no height to scroll in until it has been drawn.
  const at = shown.findIndex((entry) => entry.agent === chosen());
  if (at >= 0) tree.scrollTop = Math.min(at * ROW, Math.max(tree.scrollTop, (at + 1) * ROW - tree.clientHeight));
  drawTree();
}

function fold(id) {
  if (!run.folded.delete(id)) run.folded.add(id);
  draw();
}

tree.addEventListener("scroll", drawTree, { passive: true });
tree.addEventListener("click", ({ target }) => {
  const id = target.closest("[role=treeitem]")?.dataset.agent;
  if (id) (target.matches(".twist") ? fold : select)(id);
});
// A live cell may be replaced between press and release, and then no click would come.
tree.addEventListener("pointerdown", ({ target, pointerId }) =>
  target.matches(".twist") || target.closest("[role=treeitem]")?.setPointerCapture(pointerId));
tree.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || !shown.length) return;
  const at = shown.findIndex((entry) => entry.agent === chosen());
  const here = shown[at];
  const move = (id) => select(id, Boolean(chosen()));
  const screen = Math.floor(tree.clientHeight / ROW);
  const moves = {
    ArrowDown: at + 1, j: at + 1, ArrowUp: at - 1, k: at - 1, PageDown: at + screen, PageUp: at - screen,
    Home: 0, End: shown.length,
  };
  if (event.key in moves) move(shown[Math.max(0, Math.min(moves[event.key], shown.length - 1))].agent.id);
  else if (event.key === "ArrowRight" && here?.forks) here.open ? move(shown[at + 1].agent.id) : fold(here.agent.id);
  else if (event.key === "ArrowLeft" && here) here.open ? fold(here.agent.id) : move(here.agent.parent ?? here.agent.id);
  else if (event.key === "Enter") byId("content").focus();
  else return;
  event.preventDefault();
});
byId("filter").addEventListener("input", () => {
  tree.scrollTop = 0;
  go({ filter: byId("filter").value }, true);
});
byId("filter").addEventListener("keydown", (event) => {
  if (!["Enter", "ArrowDown"].includes(event.key) || !shown.length) return;
  event.preventDefault();
  tree.focus();
  select(shown[0].agent.id);
});
fill(byId("legend"), Object.entries(PHASES).map(([phase, label]) => span("", el("i", { class: phase }), label)));
