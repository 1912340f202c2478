// The run's heading, and the list of runs.

const TONES = ["ok", "running", "queued", "failed", "blocked", "halted"];

function drawHeading() {
  const { id, status, reason, waits, phase, project, base, branch, verified, still_failing, applied, worker, check, usage, budget, counts } = run.head;
  const total = Object.values(counts).reduce((sum, each) => sum + each, 0);
  const tones = TONES.filter((tone) => counts[tone]);
  const tone = run.connected ? runTone(status) : "halted";
  document.title = `${id} · ${status} · fanfold`;
  fill(byId("name"), span("dim", `${project} / `), id);
  fill(byId("status"), span(`chip ${tone}`, run.connected ? status : "reconnecting"));
  const why = reason || waits.map((each) => each.text).join(" · ");
  fill(byId("why"), el("span", { title: why }, why || phase));
  byId("pause").hidden = byId("stop").hidden = !going();
  byId("resume").hidden = Boolean(record) || ["running", "done"].includes(status);
  fill(byId("facts"), factList({
    Progress: [
      span("meter", tones.map((each) => el("i", { class: each, style: { flexGrow: counts[each] } }))),
      `${count(counts.ok ?? 0)} of ${plural(total, "agent")}`,
    ],
    Time: clock(now()),
    Spend: [cost(usage) || "none", budget && span("dim", ` of ${dollars(budget)}`)],
    Worker: worker,
    Base: base && el("code", {}, base.slice(0, 7)),
    Check: base && (check ? el("code", { title: check }, check) : "none"),
    Result: branch && [el("code", {}, branch), verified && span("chip ok", "passes"),
      still_failing && el("span", { class: "chip blocked", title: still_failing }, "still fails"), applied && span("chip ok", "applied")],
  }));
  fill(byId("counts"),
    tones.map((each) => span("", mark(each), `${count(counts[each])} ${each}`)),
    total > run.agents.size && span("", `this file holds the first ${count(run.agents.size)}`));
}

const started = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit", hourCycle: "h23" });

function drawRuns({ runs, all }) {
  const link = (each) =>
    el("a", { href: `#run=${encodeURIComponent(each.run)}`, "data-key": each.run, "aria-current": each.run === run.id ? "page" : null },
      mark(runTone(each.status)), el("b", {}, each.run),
      span("dim", present([`${count(each.ok)}/${count(each.tasks)}`, cost(each.usage), started.format(each.opened_at * 1000)]).join(" · ")),
      each.waits.map(({ text }) => el("span", { class: "dim needs", title: text }, text)),
      each.needs && el("span", { class: "dim needs", title: each.needs }, each.needs));
  fill(byId("runs"),
    [...Map.groupBy(runs, (each) => each.project)].map(([project, members]) =>
      [el("h2", { title: project }, members[0].name), ...members.map(link)]),
    all > runs.length && note(`${count(all - runs.length)} older runs are not listed.`));
}
