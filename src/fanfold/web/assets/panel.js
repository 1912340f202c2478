// The chosen agent's summary, transcript, output and diff. With none chosen, the run's.

const MOST_LOG_CHARS = 1_000_000;
const content = byId("content");
const AGENT_TABS = { Summary: showSummary, Transcript: showTranscript, Output: showOutput, Diff: showDiff };
const RUN_TABS = { Summary: showOverview, Diff: showDiff, Grouped: showGrouped };
const tabs = () => (chosen() ? AGENT_TABS : RUN_TABS);
const tab = () => Object.keys(tabs()).find((name) => name.toLowerCase() === address().tab?.toLowerCase()) ?? "Summary";
const openTab = (name) => go({ tab: name === "Summary" ? null : name, file: null });
let onShow = {};

function drawPanel() {
  const agent = chosen();
  fill(byId("subject"), agent ? [mark(agent.tone), el("b", {}, agent.name)] : "The whole run");
  byId("back").hidden = !agent;
  fill(byId("verbs"), agent && commandButtons(agent.verbs, agent));
  fill(byId("tabs"), Object.keys(tabs()).map((name) =>
    el("button", {
      role: "tab", id: `tab-${name}`, "data-key": name, "aria-selected": name === tab(), "aria-controls": "content",
      tabindex: name === tab() ? 0 : -1, onclick: () => openTab(name),
    }, name)));
  content.setAttribute("aria-labelledby", `tab-${tab()}`);
  const key = [run.id, run.wanted, agent?.id, tab()].join("/");
  if (onShow.key !== key) {
    onShow = { key, next: 0 };
    nearScreen.disconnect();
    growth.disconnect();
    content.replaceChildren();
    content.scrollTop = 0;
  }
  onShow.followAddress?.();
  load(onShow);
}

// One request at a time, and only if what the tab shows may have changed.
async function load(page) {
  const agent = chosen();
  const stamps = {
    Summary: agent ?? run.overview,
    Transcript: going() ? Math.floor(performance.now() / 500) : agent,
    Output: `${agent?.phase} ${agent?.steps.length}`,
    Diff: `${agent ? agent.commit : run.head.tip}`,
    Grouped: `${run.head.tip}`,
  };
  const stamp = stamps[tab()];
  if (page.busy || page.stamp === stamp) return;
  Object.assign(page, { busy: true, stamp });
  const ask = (rest) => read(run.id, agent ? `agents/${agent.id}${rest}` : rest.slice(1));
  try {
    const show = await tabs()[tab()](ask, agent, page);
    if (page === onShow) show();
  } catch (error) {
    if (page === onShow) fill(content, note(error.message));
    Object.assign(page, { stamp: undefined, next: 0, log: null });
    await pause(2000);
  }
  page.busy = false;
  if (page === onShow) load(page);
}

const part = (title, body, classes) =>
  present([body]).length > 0 && el("section", { class: classes }, el("h3", {}, title), body);
const prose = (text) => text && el("pre", { class: "prose" }, text);
const code = (text) => text && el("pre", {}, text);
const items = (entries) => entries.length > 0 && el("ul", {}, entries.map((entry) => el("li", {}, entry)));
const summary = (...parts) => () => fill(content, el("div", { class: "summary" }, parts));

function showOverview() {
  const { attention, announced, notices, value, pull_requests, still_failing } = run.overview;
  const calm = run.head.status === "running" ? "Nothing needs you so far." : "Nothing is flagged for you.";
  return summary(
    run.wanted && note(`This run has no agent ${run.wanted}.`),
    attention.length ? el("div", {}, attentionList(attention)) : el("p", { class: "calm" }, calm),
    part("Not verified", prose(still_failing), "callout blocked"),
    part("Value", code(value)),
    part("Notices", items(notices), "callout blocked"),
    part("Pull requests", items(pull_requests)),
    announced.length > 0 && el("details", {}, el("summary", {}, "Log"), code(announced.join("\n"))));
}

async function showSummary(ask, agent) {
  const { facts, reason, next_steps, take_over, flags, review, prompt, answer, value, files, checks, notices } = await ask("");
  const { input_tokens, output_tokens } = agent.usage;
  const tokens = input_tokens + output_tokens > 0 && `${count(input_tokens)} in, ${count(output_tokens)} out`;
  const checkLine = ([command, exit, failing]) =>
    [mark(exit ? "failed" : "ok"), el("code", {}, command), exit && span("dim", present([`exit ${exit}`, failing]).join(": "))];
  const fileLine = ([path, ...lines]) => [link({ agent: agent.id, tab: "Diff", file: path }, {}, el("code", {}, path)), span("figure", lineCounts(...lines))];
  const more = agent.change[0] - files.length;
  return summary(
    el("dl", {}, factList({ status: present([agent.status, agent.merge]).join(", "), ...facts, tokens })),
    part("Why it did not succeed", (reason.includes("\n") ? code : prose)(reason), `callout ${agent.tone}`),
    part("To go on", stepList(next_steps)),
    part("Look at this", items([...flags, ...notices]), "callout blocked"),
    review && part(review.approved ? "Its reviewer approves" : "Its reviewer does not approve",
      items(review.findings) || note("No findings."), `callout ${review.approved ? "ok" : "failed"}`),
    review && part("Its reviewer remarks", items(review.remarks)),
    part("Task", prose(prompt)),
    part("Answer", prose(answer)),
    part("Value", code(value)),
    part("Files", [items(files.map(fileLine)), more > 0 && note(`and ${count(more)} more`)], "plain"),
    part("Checks", items(checks.map(checkLine)), "plain"),
    part("To take it over with git", stepList(take_over)));
}

const factList = (facts) =>
  Object.entries(facts).map(([label, value]) =>
    value && el("div", {}, el("dt", {}, label), el("dd", {}, typeof value === "number" ? count(value) : value)));

async function showTranscript(ask, agent, page) {
  const { text, start, next } = await ask(`/log?since=${page.next}`);
  return () => {
    const atEnd = content.scrollTop + content.clientHeight >= content.scrollHeight - 20;
    if (!page.log || start !== page.next) {
      page.log = el("pre", { class: "log" });
      content.replaceChildren(page.log);
      if (start) content.prepend(cutNote(`fanfold logs ${run.id} ${agent.id}`));
    }
    if (text) page.log.append(text);
    page.next = next;
    if (page.log.textContent.length > MOST_LOG_CHARS) Object.assign(page, { next: 0, log: null });
    if (atEnd) content.scrollTop = content.scrollHeight;
  };
}

async function showOutput(ask, agent) {
  const { text, cut } = await ask("/output");
  const body = text ? el("pre", { class: "log" }, text) : note("It has given no output.");
  return () => fill(content, body, cut && cutNote(`fanfold show agent://${agent.id}`));
}

async function showDiff(ask, agent, page) {
  const change = await ask("/diff");
  return () => drawFiles(page, change, ask, agent);
}

byId("back").addEventListener("click", () => {
  select(null);
  tree.focus({ preventScroll: true });
});
byId("tabs").addEventListener("keydown", (event) => {
  const names = Object.keys(tabs());
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!move) return;
  openTab(names.at((names.indexOf(tab()) + move) % names.length));
  byId(`tab-${tab()}`).focus();
});
