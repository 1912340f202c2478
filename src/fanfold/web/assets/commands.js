// Stop, pause, message, approve and resume. Each opens a dialog to confirm, which also shows any error.

const dialog = byId("dialog");

function confirmCommand({ question, detail, fields = [], verb, danger, payload, done }) {
  const id = run.id;
  const problem = el("pre", { class: "prose problem", role: "alert" });
  const go = el("button", { class: danger ? "primary danger" : "primary" }, verb);
  async function submit(event) {
    event.preventDefault();
    const given = [...new FormData(event.target)].filter(([, value]) => value !== "");
    go.disabled = true;
    problem.textContent = "";
    try {
      const body = JSON.stringify({ ...payload, ...Object.fromEntries(given) });
      const reply = await (await request(runPath(id, "orders"), { method: "POST", body })).json();
      if (go.isConnected) dialog.close();
      toast(reply.started === false ? `${done} It runs at the next resume.` : done);
    } catch (error) {
      if (go.isConnected && dialog.open) problem.textContent = error.message;
      else toast(error.message);
    }
    go.disabled = false;
  }
  const cancel = el("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  dialog.replaceChildren(el("form", { onsubmit: submit },
    el("h2", { id: "question" }, question), note(detail), fields, problem, span("buttons", cancel, go)));
  dialog.showModal();
}

const limitField = (label, name, step) =>
  el("label", {}, label, el("input", { name, step, type: "number", min: 0, placeholder: "unchanged" }));

const COMMANDS = {
  pause: () => ({
    question: `Pause ${run.id}?`, detail: "Agents finish their turn, then rest until you resume.",
    verb: "Pause", payload: { command: "pause" }, done: "Pausing.",
  }),
  stop: () => ({
    question: `Stop ${run.id}?`, detail: "Every agent stops now. Its work is kept, and the run can be resumed.",
    verb: "Stop", danger: true, payload: { command: "stop" }, done: "Stopping.",
  }),
  resume: () => ({
    question: `Resume ${run.id}?`, detail: "It goes on in the background, and repeats nothing that finished.",
    fields: [
      limitField("Budget in dollars", "budget", "any"), limitField("Most tokens", "max_tokens", 1),
      limitField("Most agents", "max_agents", 1),
    ],
    verb: "Resume", payload: { command: "resume" }, done: "Resumed.",
  }),
  "stop-agent": (agent) => ({
    question: `Stop ${agent.name}?`, detail: "Its children stop too, and its work is kept. The others go on.",
    verb: "Stop", danger: true, payload: { command: "stop", agent: agent.id }, done: "Stopping.",
  }),
  message: (agent) => ({
    question: `Message ${agent.name}`,
    detail: agent.answerable ? `It is ${agent.words}${going() ? "" : " It reads this when you resume."}` : "It reads this at its next turn.",
    fields: [el("textarea", { name: "text", rows: 5, required: "", "aria-label": "Message" })],
    verb: "Send", payload: { command: "send", agent: agent.id }, done: "Sent.",
  }),
  approve: (agent) => ({
    question: `Approve ${agent.name}?`, detail: `It is ${agent.words}`,
    verb: going() ? "Approve" : "Approve and resume", payload: { command: "approve", agent: agent.id }, done: "Approved.",
  }),
};
for (const [id, describe] of Object.entries(COMMANDS)) {
  byId(id).addEventListener("click", () => confirmCommand(describe(chosen())));
}
