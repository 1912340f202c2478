// The merge queue: changes that are waiting, rejected or landed, latest first.

const MOST_QUEUED = 40;

function drawQueue() {
  const agents = [...run.agents.values()];
  const waiting = agents
    .filter((agent) => agent.phase === "landing" && !agent.landing)
    .sort((one, other) => one.steps.at(-1)[0] - other.steps.at(-1)[0]);
  const refused = agents.filter((agent) => !agent.parent && ["conflict", "rejected"].includes(agent.merge));
  const landed = agents.filter((agent) => agent.landing).sort((one, other) => other.landing[0] - one.landing[0]);
  const groups = [
    [waiting, "waiting", (agent) => [mark("running"), agent.words]],
    [refused, "refused", (agent) => [mark("failed"), agent.merge]],
    [landed, "landed", (agent) => [mark("ok"), el("code", {}, agent.landing[1].slice(0, 7))]],
  ].filter(([members]) => members.length);
  const entry = (agent, [sign, detail]) =>
    el("button", { "data-key": agent.id, onclick: () => select(agent.id) }, sign, el("b", {}, agent.name), span("dim", detail));
  fill(byId("queued"), groups.map(([members, label]) => `${count(members.length)} ${label}`).join(" · "));
  fill(byId("line"),
    groups.map(([members, label, describe]) => [
      ...members.slice(0, MOST_QUEUED).map((agent) => entry(agent, describe(agent))),
      members.length > MOST_QUEUED && note(`${count(members.length - MOST_QUEUED)} more ${label}`),
    ]),
    !groups.length && note("No change has reached the queue."));
}
