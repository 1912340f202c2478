// Where the page gets a run from: the server, or the record that an exported file holds.

const record = JSON.parse(byId("record").textContent);
const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

// sessionStorage belongs to one port and one tab. A fragment is sent to no server.
function takeToken() {
  const { token: given, ...rest } = address();
  if (!given) return false;
  sessionStorage.setItem("token", given);
  history.replaceState(null, "", `#${new URLSearchParams(rest)}`);
  return true;
}

async function request(path, options = {}) {
  const token = (sessionStorage.getItem("token") ?? "").replace(/[^!-~]/g, "");
  const response = await fetch(`/api/${path}`, { ...options, headers: { Authorization: `Bearer ${token}` } });
  if (response.ok) return response;
  throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
}

const runPath = (id, rest) => `runs/${encodeURIComponent(id)}/${rest}`;

async function read(id, path) {
  if (!record) return (await request(runPath(id, path))).json();
  // A file's lines are held once, whichever diffs it is in.
  return record.answers[path.split("?")[0].replace(/.*\/(?=diff\/)/, "")];
}

// EventSource cannot send a header, so the stream is read by hand.
async function* news(id, signal) {
  const response = await request(runPath(id, "events"), { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = part.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}
