// Comments on lines. They wait in the browser, and each task's go to its agent as one message.

const placeOf = ([sign, before, after]) => (sign === "-" ? { side: "old", line: before } : { side: "new", line: after });

function draftView(draft) {
  const remove = () => forgetDrafts([draft]);
  return el("div", { class: "comment", "data-draft": draft.id },
    el("p", {}, span("chip blocked", "not sent yet"), span("dim", `for ${draft.name}`), span("buttons", el("button", { onclick: remove }, "Delete"))),
    prose(draft.text));
}

function draftsAt(file, row) {
  const { side, line } = placeOf(row);
  return run.drafts.filter((draft) => draft.key === file.key && draft.side === side && draft.line === line).map(draftView);
}

function keepDrafts(drafts) {
  remember("comments", (run.drafts = drafts));
  drawHeading();
}

function forgetDrafts(gone) {
  keepDrafts(recall("comments").filter((draft) => !gone.some(({ id }) => id === draft.id)));
  for (const { id } of gone) content.querySelector(`[data-draft="${id}"]`)?.remove();
}

// A line that no task changed belongs to whoever made the nearest change.
function nearestChange(rows, at) {
  for (let step = 0; step < rows.length; step++) {
    const found = [rows[at + step], rows[at - step]].find((row) => row && "+-".includes(row[0]));
    if (found) return found;
  }
  return rows[at];
}

async function openComment(line, file, rows, at, ask) {
  if (line.nextSibling?.matches("form")) return line.nextSibling.elements.text.focus();
  const field = el("textarea", { name: "text", rows: 3, required: "", "aria-label": "Comment" });
  const [whom, add] = [span("dim", "Finding its author…"), el("button", { class: "primary", disabled: "" }, "Add comment")];
  const form = el("form", { class: "comment" }, field,
    el("p", {}, whom, span("buttons", el("button", { type: "button", onclick: () => form.remove() }, "Cancel"), add)));
  form.addEventListener("keydown", (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && add.click());
  line.after(form);
  field.focus();
  try {
    const { agent, name } = await ask(`/diff/${file.key}/author?${new URLSearchParams(placeOf(nearestChange(rows, at)))}`);
    whom.textContent = `For ${name}`;
    add.disabled = false;
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      if (!field.value.trim()) return;
      const quote = rows[at][3].map(([words]) => words).join("");
      const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
      const draft = { id, agent, name, key: file.key, path: file.path, ...placeOf(rows[at]), quote, text: field.value };
      keepDrafts([...recall("comments"), draft]);
      form.replaceWith(draftView(draft));
    });
  } catch (error) {
    whom.replaceWith(span("problem", error.message));
  }
}

const commentOrders = () =>
  [...Map.groupBy(run.drafts, (draft) => draft.agent)].map(([agent, drafts]) => ({
    payload: { command: "comment", agent, comments: drafts.map(({ path, side, line, quote, text }) => ({ path, side, line, quote, text })) },
    about: el("ul", {}, drafts.map((draft) => el("li", {}, el("code", {}, `${draft.path}:${draft.line}`), " ", draft.text))),
    done: () => forgetDrafts(drafts),
  }));
