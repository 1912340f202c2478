// The odd edits in full, and each repeated edit once. Every place leads to its file in the diff.

function groupedEntry({ what, places, all, rows, left }) {
  const place = ([file, line]) => link({ tab: "Diff", file }, {}, el("code", {}, line ? `${file}:${line}` : file));
  const [first, ...others] = places;
  return el("div", { class: "edit" },
    el("p", {}, place(first), el("b", {}, what)),
    rows.map(([sign, , after, tokens]) => lineView([sign, null, after, tokens])),
    left > 0 && note(`and ${plural(left, "more line")}`),
    others.length > 0 && el("details", {}, el("summary", {}, plural(all - 1, "more place")),
      el("p", { class: "paths" }, others.map(place), all > places.length && `and ${count(all - places.length)} more`)));
}

async function showGrouped(ask) {
  const { sections } = await ask("/grouped");
  return summary(
    sections.map(({ title, all, entries }) =>
      part(`${title} (${count(all)})`, [entries.map(groupedEntry), all > entries.length && cutNote(`fanfold diff ${run.id} --grouped`)])),
    !sections.length && note("Nothing has landed."));
}
