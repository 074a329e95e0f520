import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";

function send(app: ReturnType<typeof createApp>, method: string, path: string, body: unknown) {
  return app.request(path, { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
}

const BOOK = { title: "Walden", author: "Henry David Thoreau" };

test("a subtitle is stored, and is optional", async () => {
  const app = createApp();
  const { id } = await (await send(app, "POST", "/books", { ...BOOK, subtitle: "Life in the Woods" })).json();
  assert.equal((await (await app.request(`/books/${id}`)).json()).subtitle, "Life in the Woods");
  assert.equal((await send(app, "POST", "/books", BOOK)).status, 201);
});

test("a subtitle is text of a sensible length", async () => {
  for (const subtitle of [7, { text: "x" }, "x".repeat(100_000)]) {
    assert.equal((await send(createApp(), "POST", "/books", { ...BOOK, subtitle })).status, 400);
  }
});

test("other unknown fields are still refused", async () => {
  for (const extra of [{ id: "mine" }, { subtitle: "Life in the Woods", price: 0 }]) {
    assert.equal((await send(createApp(), "POST", "/books", { ...BOOK, ...extra })).status, 400);
  }
});
