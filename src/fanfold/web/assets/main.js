// Choosing a run, following it, and the keys that work anywhere.

let following = new AbortController();
let listed = { runs: [], all: 0 };
let signedOut = false;

function draw() {
  if (!run.head) return;
  byId("blank").hidden = true;
  byId("main").hidden = false;
  byId("main").dataset.view = chosen() ? "agent" : tab() === "Summary" ? "run" : "change";
  arrange();
  if (run.revealed !== chosen()?.id) {
    run.revealed = chosen()?.id;
    revealChosen();
    scrollTo(0, 0);
  }
  drawQueue();
  drawClocked();
}

// Redraws what changes as time passes, without any event.
function drawClocked() {
  drawHeading();
  drawTree();
  drawSpend();
  drawPanel();
}

function showInstead(...children) {
  byId("main").hidden = true;
  byId("blank").hidden = false;
  fill(byId("blank"), ...children);
}

function show(id) {
  run = blankRun(id);
  run.drafts = recall("comments");
  drawRuns(listed);
  showInstead(note(`Reading ${id}…`));
  follow();
}

// A browser allows a site six connections over all tabs, so a hidden tab closes its event stream.
async function follow() {
  following.abort();
  const { id } = run;
  if (!id || document.hidden) return;
  const { signal } = (following = new AbortController());
  while (!signal.aborted) {
    try {
      for await (const changes of news(id, signal)) {
        if (signal.aborted) return;
        absorb(changes);
        draw();
      }
    } catch (error) {
      if (signal.aborted || error.status === 401) return;
      if (error.status) {
        run = blankRun(id);
        return showInstead(el("h1", {}, "This run cannot be shown"), note(error.message));
      }
      if (!(error instanceof TypeError)) throw error;
    }
    Object.assign(run, { clock: now(), connected: false });
    draw();
    await pause(1000);
  }
}

function askForToken() {
  const refused = Boolean(sessionStorage.getItem("token"));
  const field = el("input", { type: "password", required: "", autocomplete: "off", "aria-label": "Token" });
  const submit = (event) => {
    event.preventDefault();
    sessionStorage.setItem("token", field.value);
    location.reload();
  };
  signedOut = true;
  following.abort();
  run = blankRun(null);
  showInstead(
    el("h1", {}, refused ? "That token was refused" : "A token is needed"),
    note("Open the address that fanfold serve printed, or give the value of FANFOLD_TOKEN."),
    el("form", { onsubmit: submit }, field, el("button", { class: "primary" }, "Open")));
  field.focus();
}

function route() {
  const { run: named, agent, filter = "" } = address();
  const id = record ? run.id : named ?? run.id ?? (listed.runs.find((each) => each.status === "running") ?? listed.runs[0])?.run;
  if (!id) return showInstead(el("h1", {}, "No runs yet"), note(["Start one with ", el("code", {}, "fanfold run tasks.md"), "."]));
  if (id !== run.id) show(id);
  if (!named) history.replaceState(null, "", href(address()));
  if (byId("filter").value !== filter) byId("filter").value = filter;
  run.wanted = agent;
  draw();
}

async function listRuns() {
  for (; !signedOut; await pause(2000)) {
    try {
      listed = await (await request("runs")).json();
    } catch (error) {
      if (error.status === 401) askForToken();
      continue;
    }
    drawRuns(listed);
    if (!run.id) route();
  }
}

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || dialog.open || !run.head) return;
  if (event.target.closest("form")) return;
  if (event.key === "Escape") {
    go({ agent: null, tab: null, file: null, filter: null });
    tree.focus();
  } else if (event.target === byId("filter")) return;
  else if (event.key === "/") byId("filter").focus();
  else if (Object.keys(tabs())[event.key - 1]) openTab(Object.keys(tabs())[event.key - 1]);
  else return;
  event.preventDefault();
});
byId("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
  if (!record) localStorage.setItem("theme", style.colorScheme);
});
addEventListener("resize", draw);

if (record) {
  byId("side").hidden = true;
  run = blankRun(record.changes.run.id);
  absorb(record.changes);
  addEventListener("hashchange", route);
  route();
} else {
  document.documentElement.style.colorScheme = localStorage.getItem("theme") ?? "";
  takeToken();
  addEventListener("hashchange", () => (takeToken() ? location.reload() : signedOut || route()));
  document.addEventListener("visibilitychange", follow);
  setInterval(() => going() && !document.hidden && drawClocked(), 500);
  listRuns();
}
