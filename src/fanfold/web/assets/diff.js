// A patch, file by file. Consecutive lines of one kind share an element, and a collapsed file has none.

const OPEN_LINES = 1500;
const KINDS = { "+": "added", "-": "removed", "@": "hunk", "\\": "hunk" };

function blocks(lines) {
  const found = [];
  let [before, after] = [0, 0];
  for (const line of lines) {
    const kind = KINDS[line[0]] ?? "same";
    if (line[0] === "@") [before, after] = line.match(/-(\d+)\S* \+(\d+)/).slice(1).map(Number);
    if (found.at(-1)?.kind !== kind) found.push({ kind, before: [], after: [], text: [] });
    const block = found.at(-1);
    block.before.push(kind === "same" || kind === "removed" ? before++ : "");
    block.after.push(kind === "same" || kind === "added" ? after++ : "");
    block.text.push(line);
  }
  return found.map(({ kind, before, after, text }) =>
    el("div", { class: kind }, [before, after, text].map((column) => el("pre", {}, column.join("\n")))));
}

function diffView({ files, cut, missing }, command) {
  if (missing) return note("The run's repository is gone.");
  let room = OPEN_LINES;
  const fileView = ({ path, notes, hunks }) => {
    const lines = hunks.split("\n").slice(0, -1);
    const counted = (sign) => lines.filter((line) => line[0] === sign).length;
    const body = el("div", { class: "hunks" });
    const show = () => body.firstChild || body.append(el("div", {}, blocks(lines)));
    const open = lines.length <= room;
    if (open) {
      room -= lines.length;
      show();
    }
    const said = notes.map((text) => text.replace(/ mode 100644$|(?<=^Binary).*/, "")).join(", ");
    return el("details", { class: "file", open: open ? "" : null, ontoggle: show },
      el("summary", {}, el("b", {}, path), span("dim", said), span("figure", lineCounts(counted("+"), counted("-")))),
      body);
  };
  return [files.map(fileView), cut ? cutNote(command) : !files.length && note("No change is recorded.")];
}

const cutNote = (command) => note(["This is only a part. For all of it: ", el("code", {}, command)]);
