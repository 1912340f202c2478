// A change, file by file. A file's lines are fetched when it is open and near the screen.

const FILES_AT_ONCE = 200;
const OPEN_LINES = 1000;
const KINDS = { "+": "added", "-": "removed", " ": "same" };

const cutNote = (command) => note(["This is only a part. For all of it: ", el("code", {}, command)]);
const fileCounts = (file) => span("figure", file.binary ? "binary" : lineCounts(file.added, file.removed));
const fileChips = (file) => [file.test && span("chip blocked", "test"), file.generated && span("chip halted", "generated")];
const nearScreen = new IntersectionObserver(
  (entries) => entries.forEach((entry) => entry.isIntersecting && entry.target.fetchLines()),
  { root: byId("content"), rootMargin: "600px" });

// The files above the one that an address names grow as they load. It stays in place until the reader moves.
let pinned = null;
const growth = new ResizeObserver(() => pinned?.isConnected && pinned.scrollIntoView());
for (const kind of ["wheel", "pointerdown", "keydown"]) addEventListener(kind, () => (pinned = null), { passive: true });

// A row is a sign, an old and a new line number, and tokens: each a text and its classes.
function lineView([sign, before, after, tokens], onComment) {
  const text = el("code", {}, tokens.map(([words, classes]) => (classes ? span(classes, words) : words)));
  if (!KINDS[sign]) return el("div", { class: "row hunk" }, span(), text);
  const label = `Comment on ${after ? `line ${after}` : `removed line ${before}`}`;
  const numbers = { class: "numbers", "data-before": before, "data-after": after };
  return el("div", { class: `row ${KINDS[sign]}` },
    onComment ? el("button", { ...numbers, "aria-label": label, title: label, onclick: onComment }) : el("span", numbers), text);
}

function fileView(file, ask, agent, onMark) {
  const body = el("div", { class: "hunks" });
  const rows = [];
  async function fetchFrom(since) {
    const waiting = body.appendChild(note("Loading…"));
    try {
      let part = await ask(`/diff/${file.key}?since=${since}`);
      if (record) part = { rows: part.rows.slice(since, since + OPEN_LINES), left: Math.max(0, part.rows.length - since - OPEN_LINES), cut: part.cut || part.left > 0 };
      for (const row of part.rows) {
        const at = rows.push(row) - 1;
        const line = lineView(row, !record && (() => openComment(line, file, rows, at, ask)));
        waiting.before(line, ...draftsAt(file, row));
      }
      const more = el("button", { class: "more", onclick: () => (more.remove(), fetchFrom(rows.length)) }, `Show more (${plural(part.left, "line")} left)`);
      waiting.replaceWith(...present([
        part.left ? more : part.cut && cutNote(diffCommand(agent)),
        !rows.length && !part.cut && !part.left && note(file.binary ? "A binary file has no lines to show." : "No line has changed."),
      ]));
    } catch (error) {
      const again = el("button", { class: "more", onclick: () => (again.remove(), fetchFrom(since)) }, `${error.message} Try again`);
      waiting.replaceWith(again);
    }
    body.style.minHeight = "";
  }
  const lines = file.added + file.removed;
  const box = el("input", { type: "checkbox", "aria-label": `${file.path} is read`, onchange: () => {
    remember("read", [...recall("read").filter((key) => key !== file.key), ...(box.checked ? [file.key] : [])]);
    view.open = !box.checked;
    view.scrollIntoView({ block: "nearest" });
    onMark();
  } });
  box.checked = recall("read").includes(file.key);
  const open = !box.checked && !file.generated && lines > 0 && (lines <= OPEN_LINES || file.test);
  const view = el("details", { class: "file", open: open ? "" : null, "aria-label": file.path, ontoggle: () => {
    nearScreen.unobserve(view);
    nearScreen.observe(view);
  } },
    el("summary", {}, el("b", {}, file.path), fileChips(file), span("dim", file.notes.join(", ")), fileCounts(file), el("label", {}, box, "Read")),
    body);
  body.style.minHeight = `${Math.min(lines + 7, 40) * 20}px`;
  view.fetchLines = () => view.open && !body.firstChild && fetchFrom(0);
  return view;
}

const diffCommand = (agent) => `fanfold diff ${run.id} ${agent?.id ?? ""}`;

// `page.views` outlasts a new commit, so a file whose change is the same keeps its place and its state.
function drawFiles(page, { files, all, added, removed, missing }, ask, agent) {
  if (missing) return fill(content, note("The run's repository is gone."));
  if (!all) return fill(content, note(agent ? "No change is recorded." : "Nothing has landed."));
  if (!page.list?.isConnected) {
    Object.assign(page, { views: new Map(), most: FILES_AT_ONCE, list: el("nav", { "aria-label": "Files" }), column: el("div") });
    content.replaceChildren(el("div", { class: "change" }, page.list, page.column));
    growth.observe(page.column);
  }
  const more = () => files.length > page.most
    ? el("button", { class: "more", onclick: () => ((page.most += FILES_AT_ONCE), drawAll()) }, `Show more (${plural(files.length - page.most, "file")} left)`)
    : all > files.length && cutNote(`${diffCommand(agent)} --stat`);
  function drawList() {
    const read = new Set(recall("read"));
    const entry = (file) => {
      const cut = file.path.lastIndexOf("/") + 1;
      return link({ ...address(), file: file.path },
        { title: file.path, "data-key": file.key, "aria-current": file.path === address().file ? "true" : null, onclick: () => reveal(file) },
        mark(read.has(file.key) ? "ok" : "queued", read.has(file.key) ? "read" : "unread"),
        el("b", {}, file.path.slice(cut)), span("dim", file.path.slice(0, cut)), fileChips(file), fileCounts(file));
    };
    fill(page.list,
      el("p", { class: "totals" }, el("b", {}, plural(all, "file")), span("figure", lineCounts(added, removed)),
        span("aside", `${count(files.filter((file) => read.has(file.key)).length)} read`)),
      !record && el("p", { class: "dim" }, "To comment on a line, click its number."),
      files.slice(0, page.most).map(entry), more());
  }
  function drawAll() {
    const views = files.slice(0, page.most).map((file) => [file.key, page.views.get(file.key) ?? fileView(file, ask, agent, () => page.drawList())]);
    page.views = new Map(views);
    const wanted = new Set(page.views.values());
    for (const old of [...page.column.children]) if (!wanted.has(old)) (nearScreen.unobserve(old), old.remove());
    present([[...wanted], more()]).forEach((view, at) => view.isConnected || page.column.insertBefore(view, page.column.children[at] ?? null));
    drawList();
  }
  function reveal(file) {
    pinned = Object.assign(page.views.get(file.key), { open: true });
    pinned.scrollIntoView();
    const entry = page.list.querySelector("[aria-current]");
    if (entry && Math.abs(entry.offsetTop - page.list.scrollTop - page.list.clientHeight / 2) > page.list.clientHeight / 2) page.list.scrollTop = entry.offsetTop - 60;
  }
  page.drawList = drawList;
  page.followAddress = () => {
    if (page.file === address().file) return;
    page.file = address().file;
    const at = files.findIndex((file) => file.path === page.file);
    page.most = Math.max(page.most, at + 1);
    drawAll();
    if (at >= 0) reveal(files[at]);
  };
  drawAll();
  page.followAddress();
}
