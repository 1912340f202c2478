// The state of the displayed run, built from the server's changes.

const blankRun = (id) => ({
  id, head: null, overview: null, spend: [], agents: new Map(), clock: 0, heardAt: 0, connected: true,
  wanted: null, folded: new Set(), drafts: [],
});
let run = blankRun(null);

function absorb(changes) {
  if (changes.fresh) run.agents.clear();
  for (const agent of changes.agents) run.agents.set(agent.id, { ...agent, activeAt: changes.clock - agent.idle });
  run.head = changes.run ?? run.head;
  run.overview = changes.overview ?? run.overview;
  run.spend = changes.spend ?? run.spend;
  run.clock = changes.clock;
  run.heardAt = performance.now();
  run.connected = true;
}

const going = () => !record && run.connected && run.head?.status === "running";
const now = () => run.clock + (going() ? (performance.now() - run.heardAt) / 1000 : 0);
// An address may give an agent's id or its name.
const chosen = () =>
  run.wanted ? run.agents.get(run.wanted) ?? [...run.agents.values()].find((agent) => !agent.parent && agent.name === run.wanted) : undefined;

function stretches(agent, until) {
  return agent.steps
    .map(([from, phase], at) => ({ from, phase, to: agent.steps[at + 1]?.[0] ?? until }))
    .filter((stretch) => stretch.phase);
}

// The length and ticks of the time axis. In a live run it grows in steps, so that bars keep still.
function axis() {
  const length = Math.max(now(), 1);
  const steps = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800];
  const step = steps.find((each) => each * 6 >= length) ?? 3600 * Math.ceil(length / 6 / 3600);
  const end = going() ? step * (Math.floor(length / step) + 1) : length;
  return { end, step, ticks: Array.from({ length: Math.ceil(end / step - 0.4) }, (_, at) => at * step) };
}
