// The buttons that act on a run. The server says first what each will do, and then what happened.

const dialog = byId("dialog");

// Each of `orders` is a payload, with something to show about it and to do once it is carried out.
function confirmCommand({ question, fields = [], verb, danger, payload, orders = [{ payload }] }) {
  const id = run.id;
  const problem = el("pre", { class: "prose problem", role: "alert" });
  const confirm = el("button", { class: danger ? "primary danger" : "primary", disabled: "" }, verb);
  const said = [];
  for (const order of orders) order.view = el("div", { class: "order" }, order.about, note("…"));
  async function preview(order) {
    const { command, agent = "" } = order.payload;
    try {
      order.view.lastChild.replaceWith(prose((await read(id, `consequences?${new URLSearchParams({ command, agent })}`)).text));
      order.allowed = true;
    } catch (error) {
      const discard = order.done && el("button", { type: "button", onclick: () => (order.done(), order.view.remove()) }, "Discard");
      order.view.lastChild.replaceWith(el("p", { class: "problem" }, error.message, " ", discard));
    }
  }
  async function submit(event) {
    event.preventDefault();
    const given = Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value !== ""));
    Object.assign(confirm, { disabled: true, textContent: "Working…" });
    problem.textContent = "";
    try {
      for (const order of orders.filter((each) => each.allowed)) {
        const body = JSON.stringify({ ...order.payload, ...given });
        said.push((await (await request(runPath(id, "orders"), { method: "POST", body })).json()).text);
        order.allowed = false;
        if (id === run.id) order.done?.();
      }
      if (confirm.isConnected) dialog.close();
      toast(said.join("\n"));
    } catch (error) {
      const text = [...said, error.message].join("\n");
      if (confirm.isConnected && dialog.open) problem.textContent = text;
      else toast(text);
    }
    Object.assign(confirm, { disabled: false, textContent: verb });
  }
  const cancel = el("button", { type: "button", onclick: () => dialog.close() }, "Close");
  dialog.replaceChildren(el("form", { onsubmit: submit },
    el("h2", { id: "question" }, question), orders.map((order) => order.view), fields, problem, span("buttons", cancel, confirm)));
  dialog.showModal();
  Promise.all(orders.map(preview)).then(() => (confirm.disabled = !orders.some((order) => order.allowed)));
}

const limitField = (label, name, step) =>
  el("label", {}, label, el("input", { name, step, type: "number", min: 0, placeholder: "unchanged" }));
const textField = (label, name) => el("textarea", { name, rows: 5, required: "", autofocus: "", "aria-label": label, placeholder: label });
const ofAgent = (command, verb, more = {}) => (agent) =>
  ({ label: verb, question: `${verb} ${agent.name}?`, verb, payload: { command, agent: agent.id }, ...more });
const ofRun = (command, verb, more = {}) => ({ label: verb, question: `${verb} ${run.id}?`, verb, payload: { command }, ...more });

const COMMANDS = {
  comments: () => {
    const label = `Send ${plural(run.drafts.length, "comment")}`;
    return { label, primary: true, question: `${label}?`, verb: "Send", orders: commentOrders() };
  },
  add: () => ofRun("add", "Add", { label: "Add a task", question: `Add a task to ${run.id}`, fields: [textField("What to do", "prompt")] }),
  pause: () => ofRun("pause", "Pause"),
  "stop-run": () => ofRun("stop", "Stop", { label: "Stop run", danger: true }),
  resume: () => ofRun("resume", "Resume", {
    fields: [limitField("Budget in dollars", "budget", "any"), limitField("Most tokens", "max_tokens", 1), limitField("Most agents", "max_agents", 1)],
  }),
  apply: () => ofRun("apply", "Apply", {
    primary: run.head.status === "done" && !run.drafts.length,
    fields: run.drafts.length > 0 && el("p", { class: "problem" }, `You have not sent ${plural(run.drafts.length, "comment")}.`),
  }),
  send: (agent) => {
    const label = agent.answerable ? "Answer" : "Message";
    return ofAgent("send", "Send", { label, primary: agent.answerable, question: `${label} ${agent.name}`, fields: [textField(label, "text")] })(agent);
  },
  approve: ofAgent("approve", "Approve"),
  retry: ofAgent("retry", "Retry"),
  stop: ofAgent("stop", "Stop", { label: "Stop agent", danger: true }),
  drop: ofAgent("drop", "Drop", { danger: true }),
};

// A button that has not changed is kept, so it names its agent, and is described afresh at each click.
function commandButtons(verbs, agent) {
  return !record && run.connected && verbs.map((verb) => {
    const { label, primary, danger } = COMMANDS[verb](agent);
    return el("button", {
      class: primary ? "primary" : danger ? "danger" : null, "data-key": `${verb}-${agent?.id ?? "run"}`,
      onclick: () => confirmCommand(COMMANDS[verb](agent)),
    }, label);
  });
}
