// What needs a person, with what can be done about each thing.

const ATTENTION_TONES = { run: "failed", failed: "failed", follow_up: "failed", stopped: "halted", skipped: "halted", merge: "running", file: "running" };

const withCode = (text) => text.split(/`([^`]+)`/).map((each, at) => (at % 2 ? el("code", {}, each) : each));

function attentionItem({ kind, code: reason, agent: id, name, text, detail, ref, others, paths, steps, verbs }) {
  const agent = { id, name, answerable: kind === "question" };
  const landed = ["tests", "flag", "merge", "file"].includes(kind);
  const offered = verbs.filter((verb) => !(landed || agent.answerable) || verb !== "retry");
  const more = present([
    code(detail),
    !landed && stepList(steps),
  ]);
  return el("li", {},
    el("div", {},
      el("p", {}, id && link({ agent: id }, { class: "task" }, name), withCode(agent.answerable ? text.replace(`${reason}: `, "") : text)),
      ref && el("p", { class: "paths" }, "Its work is kept on", el("code", {}, ref)),
      others.length > 0 && el("p", { class: "paths" }, kind === "skipped" ? "It comes after" : "It met", others.map((other) => link({ agent: other }, {}, other))),
      paths.length > 0 && el("p", { class: "paths" }, paths.slice(0, 4).map((file) => link({ agent: id, tab: "Diff", file }, {}, el("code", {}, file)))),
      more.length > 0 && el("details", { open: kind === "run" ? "" : null }, el("summary", {}, detail ? "Output and next steps" : "Next steps"), more)),
    span("buttons", landed && link({ agent: id, tab: "Diff" }, { class: "button" }, "See the change"), commandButtons(offered, agent)));
}

function attentionList(kinds) {
  const group = ([first, ...alike]) => [
    attentionItem(first),
    alike.length > 0 && el("li", {}, el("details", {},
      el("summary", {}, `${count(alike.length)} more like it`), el("ul", {}, alike.map(attentionItem)))),
  ];
  return kinds.map(({ kind, title, all, groups }) =>
    el("section", { class: `attention ${ATTENTION_TONES[kind] ?? "blocked"}`, "aria-label": title },
      el("h3", {}, title, all > 1 && span("chip", count(all))),
      el("ul", {}, groups.map(group), all > groups.flat().length && el("li", {}, cutNote(`fanfold show ${run.id}`)))));
}

const stepList = (steps) =>
  steps.length > 0 && el("ul", { class: "steps" }, steps.map(([command, what]) => el("li", {}, el("code", {}, command), span("note", what))));
