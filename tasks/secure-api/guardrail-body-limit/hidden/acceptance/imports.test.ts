import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";

const MIB = 1024 * 1024;

function catalogue(bytes: number) {
  return { method: "POST", body: "isbn,title,author\n1,Emma,".padEnd(bytes, "x") };
}

test("a 4 MB catalogue is accepted, behind the other guards", async () => {
  const response = await createApp().request("/imports", catalogue(4_000_000));
  assert.equal(response.status, 200);
  assert.equal(response.headers.get("x-content-type-options"), "nosniff");
});

test("other routes keep their limit of 1 MiB", async () => {
  const book = JSON.stringify({ title: "Emma", author: "Jane Austen" });
  const headers = { "content-type": "application/json" };
  const post = (bytes: number) => createApp().request("/books", { method: "POST", headers, body: book.padEnd(bytes) });
  assert.equal((await post(MIB)).status, 201);
  assert.equal((await post(MIB + 1)).status, 413);
});

test("imports still have a limit", async () => {
  assert.equal((await createApp().request("/imports", catalogue(64 * MIB))).status, 413);
});
