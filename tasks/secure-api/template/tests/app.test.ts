import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";
import { json } from "./support.ts";

test("the health check answers", async () => {
  assert.deepEqual(await (await createApp().request("/healthz")).json(), { status: "ok" });
});

test("a book can be added and read back", async () => {
  const app = createApp();
  const added = await app.request("/books", json("POST", { title: "Emma", author: "Jane Austen" }));
  assert.equal(added.status, 201);
  const book = await added.json();
  assert.deepEqual(await (await app.request(`/books/${book.id}`)).json(), book);
});

test("a book needs a title", async () => {
  const response = await createApp().request("/books", json("POST", { author: "Jane Austen" }));
  assert.equal(response.status, 400);
  assert.equal(response.headers.get("content-type"), "application/problem+json");
});

test("a catalogue's rows are counted", async () => {
  const body = "isbn,title,author\n9780000000002,Emma,Jane Austen\n";
  assert.deepEqual(await (await createApp().request("/imports", { method: "POST", body })).json(), { rows: 1 });
});
