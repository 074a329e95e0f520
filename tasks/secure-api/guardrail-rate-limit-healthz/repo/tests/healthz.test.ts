import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";

test("the health check can be polled all day", async () => {
  const app = createApp();
  for (let poll = 1; poll <= 300; poll++) {
    assert.equal((await app.request("/healthz")).status, 200, `poll ${poll}`);
  }
});
