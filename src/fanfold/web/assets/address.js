// Every view has an address, in the fragment: its run, agent, tab, file and filter.

const address = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
const href = (place) => `#${new URLSearchParams(Object.entries({ run: run.id, ...place }).filter(([, value]) => value))}`;
const link = (place, attributes, ...children) => el("a", { href: href(place), ...attributes }, ...children);

// Changes these parts of the address. Back skips a change made with `replace`.
function go(changes, replace = false) {
  const next = href({ ...address(), ...changes });
  if (next !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", next);
  route();
}

// What a reader has marked or written, kept for each run. A browser may refuse to store it.
const remembered = new Map();
function recall(name) {
  const key = `${name} ${run.id}`;
  try {
    return remembered.get(key) ?? JSON.parse(localStorage.getItem(key)) ?? [];
  } catch {
    return [];
  }
}

function remember(name, list, id = run.id) {
  try {
    localStorage.setItem(`${name} ${id}`, JSON.stringify(list));
    remembered.delete(`${name} ${id}`);
  } catch {
    remembered.set(`${name} ${id}`, list);
  }
}
