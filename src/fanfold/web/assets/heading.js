// The run's heading, and the list of runs.

const TONES = ["ok", "running", "queued", "failed", "blocked", "declined", "halted", "dropped"];

function drawHeading() {
  const { id, status, reason, waits, phase, project, base, branch, verified, still_failing, applied, worker, check, usage, budget, tasks, verbs } = run.head;
  const total = Object.values(tasks).reduce((sum, each) => sum + each, 0);
  const tone = run.connected ? runTone(status) : "halted";
  document.title = `${id} · ${status} · fanfold`;
  fill(byId("name"), span("dim", `${project} / `), id);
  fill(byId("status"), span(`chip ${tone}`, run.connected ? status : "reconnecting"));
  const why = reason || waits.map((each) => each.text).join(" · ");
  fill(byId("why"), el("span", { title: why }, why || phase));
  fill(byId("orders"), commandButtons(present([run.drafts.length && "comments", verbs])));
  fill(byId("facts"), factList({
    Progress: [
      span("meter", TONES.map((each) => tasks[each] && el("i", { class: each, style: { flexGrow: tasks[each] } }))),
      `${count(tasks.ok ?? 0)} of ${plural(total, "task")}`,
    ],
    Time: clock(now()),
    Spend: [cost(usage) || "none", budget && span("dim", ` of ${dollars(budget)}`)],
    Worker: worker,
    Result: branch && [el("code", {}, branch), verified && span("chip ok", "passes"),
      still_failing && el("span", { class: "chip blocked", title: still_failing }, "still fails"), applied && span("chip ok", "applied")],
    Base: base && el("code", {}, base.slice(0, 7)),
    Check: base && (check ? el("code", { title: check }, check) : "none"),
  }));
}

const started = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

function drawRuns({ runs, all }) {
  const entry = (each) =>
    el("a", { href: `#run=${encodeURIComponent(each.run)}`, "data-key": each.run, "aria-current": each.run === run.id ? "page" : null },
      mark(runTone(each.status)), el("b", {}, each.run),
      span("dim", present([`${count(each.ok)}/${count(each.tasks)}`, cost(each.usage), started.format(each.opened_at * 1000)]).join(" · ")),
      each.waits.map(({ text }) => el("span", { class: "dim needs", title: text }, text)),
      each.needs && el("span", { class: "dim needs", title: each.needs }, each.needs));
  fill(byId("runs"),
    [...Map.groupBy(runs, (each) => each.project)].map(([project, members]) =>
      [el("h2", { title: project }, members[0].name), ...members.map(entry)]),
    all > runs.length && note(`${count(all - runs.length)} older runs are not listed.`));
}
