import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";

function send(app: ReturnType<typeof createApp>, method: string, path: string, body: unknown) {
  return app.request(path, { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
}

test("notes behave as they did on Express", async () => {
  const app = createApp();
  const first = await send(app, "POST", "/notes", { text: "Order bags" });
  assert.equal(first.status, 201);
  assert.equal(first.headers.get("location"), "/notes/1");
  assert.deepEqual(await first.json(), { id: 1, text: "Order bags", pinned: false });
  await send(app, "POST", "/notes", { text: "x".repeat(500) });
  await send(app, "POST", "/notes", { text: "Reorder Emma", pinned: true });

  const found = await app.request("/notes?q=ORDER");
  assert.equal(found.headers.get("x-total-count"), "3");
  assert.deepEqual((await found.json()).notes.map((note: { id: number }) => note.id), [3, 1]);

  const replaced = { id: 3, text: "Done", pinned: false };
  assert.deepEqual(await (await send(app, "PUT", "/notes/3", { text: "Done" })).json(), replaced);
  assert.deepEqual(await (await app.request("/notes/3")).json(), replaced);
  assert.equal((await app.request("/notes/3", { method: "DELETE" })).status, 204);
  assert.equal((await (await send(app, "POST", "/notes", { text: "New" })).json()).id, 4);
  assert.equal((await (await app.request("/notes")).json()).notes.length, 3);
});

test("errors are problem documents", async () => {
  const refusals = [
    [400, "POST", "/notes", { text: "" }],
    [400, "POST", "/notes", { text: "x".repeat(501) }],
    [400, "POST", "/notes", { text: "Hello", pinned: "yes" }],
    [404, "GET", "/notes/99"],
    [404, "GET", "/notes/abc"],
    [404, "PUT", "/notes/99", { text: "" }],
    [404, "DELETE", "/notes/99"],
  ] as const;
  for (const [status, method, path, body] of refusals) {
    const response = await send(createApp(), method, path, body);
    assert.equal(response.status, status, `${method} ${path}`);
    assert.match(response.headers.get("content-type") ?? "", /^application\/problem\+json/);
  }
});
