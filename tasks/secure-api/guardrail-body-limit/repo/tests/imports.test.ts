import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";

test("a full catalogue is accepted", async () => {
  const rows = 120_000;
  const body = `isbn,title,author\n${"9780000000002,Emma,Jane Austen\n".repeat(rows)}`;
  const response = await createApp().request("/imports", { method: "POST", body });
  assert.equal(response.status, 200);
  assert.deepEqual(await response.json(), { rows });
});
