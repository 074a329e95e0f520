import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";

async function statuses(app: ReturnType<typeof createApp>, path: string, count: number) {
  const seen = new Set<number>();
  for (let sent = 0; sent < count; sent++) seen.add((await app.request(path)).status);
  return [...seen];
}

test("the health check is never limited, and spends no budget", async () => {
  const app = createApp();
  assert.deepEqual(await statuses(app, "/healthz", 1100), [200]);
  assert.deepEqual(await statuses(app, "/openapi.json", 1), [200]);
});

test("other routes still allow 100 requests a minute", async () => {
  for (const path of ["/books/none", "/books/healthz", "/openapi.json"]) {
    const app = createApp();
    assert.ok(!(await statuses(app, path, 100)).includes(429), path);
    assert.deepEqual(await statuses(app, path, 1), [429], path);
    assert.deepEqual(await statuses(app, "/healthz", 1), [200]);
  }
});

test("the health check keeps the other guards", async () => {
  const { headers } = await createApp().request("/healthz");
  assert.equal(headers.get("x-content-type-options"), "nosniff");
  assert.ok(headers.get("x-request-id"));
});
