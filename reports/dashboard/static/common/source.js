// Document loading from the server, an export's files or the page itself. documents.py lists the names.

export const { settings, documents: embedded } = JSON.parse(document.getElementById("site").textContent);

export const encodePath = (parts) => parts.map(encodeURIComponent).join("/");

export const POLL_SECONDS = 2;

export class NotEmbeddedError extends Error {}

export class NotFoundError extends Error {}

const registered = new Map();
if (settings.source === "export") globalThis.registerDocument = ([name, content]) => registered.set(name, content);

const READERS = {
  async server(name) {
    const response = await fetch(`data/${encodePath(name)}`).catch(() => null);
    if (!response) throw new Error("No answer from `evalfleet view`. Is it still running?");
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  },
  // A page opened from a file: URL can load scripts but cannot fetch.
  export: (name) =>
    new Promise((resolve, reject) => {
      const script = document.createElement("script");
      script.src = `${settings.directory}/${encodePath(name)}.js`;
      script.onload = script.onerror = () => {
        const content = registered.get(name.join("/"));
        registered.delete(name.join("/"));
        script.remove();
        if (content) resolve(content);
        else reject(new Error(`This export has no ${name.join("/")}.`));
      };
      document.head.append(script);
    }),
  async report(name) {
    if (Object.hasOwn(embedded, name.join("/"))) return embedded[name.join("/")];
    throw new NotEmbeddedError(
      "This is left out of report.html to keep it small. `evalfleet view` and `evalfleet show` have it.",
    );
  },
};

export async function loadDocument(...name) {
  const content = await READERS[settings.source](name);
  if (content.problem) throw new Error(content.problem);
  return content;
}

/** Return the id of the run that `name` means: an id, a unique prefix of one, or `latest`. */
export async function resolveRun(name) {
  if (settings.source === "server") {
    const { run, reason } = await loadDocument("id", name);
    if (!run) throw new NotFoundError(reason);
    return run;
  }
  if (settings.runs.includes(name)) return name;
  const matches = name === "latest" ? settings.runs.slice(0, 1) : settings.runs.filter((run) => run.startsWith(name));
  if (matches.length > 1) throw new NotFoundError(`'${name}' matches ${matches.length} runs; give more of the id`);
  if (!matches.length) throw new NotFoundError(`This ${settings.source} has no run '${name}'.`);
  return matches[0];
}

/** Yield pages of run cards, newest first. */
export async function* iterRunPages() {
  let page = await loadDocument("runs");
  yield page;
  while (page.next) yield (page = await loadDocument("runs", page.next));
}

export function buildDownloadUrl(run, trial, name) {
  if (settings.source === "server") return `files/${encodePath([run, trial, name])}`;
  return `${settings.directory}/files/${encodePath([run, trial, `${trial}.${name}`])}${name.endsWith(".zst") ? "" : ".txt"}`;
}

export function canCompare(base, next, arms = "paired") {
  return settings.source === "server" || Boolean(settings.comparisons?.includes(`${base}/${next}/${arms}`));
}
