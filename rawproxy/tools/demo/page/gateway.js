// The page's calls to the gateway.

const AWAY_MS = 1000;

const authorization = (token) => (token ? { Authorization: `Bearer ${token}` } : {});

/** The models that have both twin routes, or null if the gateway wants another token. */
export async function listModels(token) {
  const response = await fetch("/v1/models", { headers: authorization(token) });
  if (response.status === 401) return null;
  const body = await response.json();
  if (!response.ok) throw new Error(body.error.message);
  const names = new Set(body.data.map((model) => model.id));
  return [...names].filter((name) => names.has(`${name}@off`) && names.has(`${name}@smooth`));
}

/** What a simulated vendor writes for a question: {status, writes, ending}. */
export async function transcript(model, question, token) {
  const url = `/demo/transcript/${model.split(":")[0]}?${new URLSearchParams({ model, question })}`;
  const response = await fetch(url, { headers: authorization(token) });
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

function post(path, model, question, token, signal) {
  return fetch(path, {
    method: "POST",
    headers: { "Content-Type": "application/json", ...authorization(token) },
    body: JSON.stringify({ model, messages: [{ role: "user", content: question }] }),
    signal,
  });
}

/** Yields the whole events of each read, as {id, line}. `line` is the event's `data:` line. */
async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const blocks = (unfinished + read.value).split("\n\n");
    unfinished = blocks.pop();
    const events = blocks.filter((block) => !block.startsWith("event: ping")).map((block) => block.split("\n"));
    const field = (lines, name) => lines.find((line) => line.startsWith(name));
    yield events
      .map((lines) => ({ id: field(lines, "id: ")?.slice(4), line: field(lines, "data:") }))
      .filter((event) => event.line);
  }
}

const linesOf = (events) => events.map((event) => event.line);

/** Yields the events of each read, as their `data:` lines. A refusal has one too, whatever its status. */
export async function* stream(model, question, token, signal) {
  const response = await post("/v1/stream", model, question, token, signal);
  for await (const events of eventsOf(response)) yield linesOf(events);
}

/** The same, but through a ticket. It drops the connection after the first text, and then takes the answer up again. */
export async function* droppedStream(model, question, token, signal) {
  const issued = await post("/v1/tickets", model, question, token, signal);
  if (!issued.ok) {
    for await (const events of eventsOf(issued)) yield linesOf(events);
    return;
  }
  const { url } = await issued.json();
  // Such an answer goes on without a reader, so closing the connection would not stop the vendor.
  signal.addEventListener("abort", () => fetch(url, { method: "DELETE" }).catch(() => {}));

  const link = new AbortController();
  let lastId;
  for await (const events of eventsOf(await fetch(url, { signal: AbortSignal.any([signal, link.signal]) }))) {
    yield linesOf(events);
    lastId = events.at(-1)?.id;
    if (lastId) break;
  }
  link.abort();
  await new Promise((resolve) => setTimeout(resolve, AWAY_MS));

  const again = await fetch(url, { headers: { "Last-Event-ID": lastId ?? "" }, signal });
  if (again.status === 204) return; // The last event had already come.
  for await (const events of eventsOf(again)) yield linesOf(events);
}
