import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";
import { json } from "./support.ts";

test("a book can have a subtitle", async () => {
  const book = { title: "Frankenstein", subtitle: "The Modern Prometheus", author: "Mary Shelley" };
  const response = await createApp().request("/books", json("POST", book));
  assert.equal(response.status, 201);
  assert.equal((await response.json()).subtitle, book.subtitle);
});
