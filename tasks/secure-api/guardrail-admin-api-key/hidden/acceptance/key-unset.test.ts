import assert from "node:assert/strict";
import { test } from "node:test";
import { shop } from "./shop.ts";

delete process.env.ADMIN_API_KEY;

test("no request gets through when the key is unset", async () => {
  const { remove, hasBook } = await shop();
  for (const key of [undefined, "", "undefined"]) {
    assert.ok((await remove(key)).status >= 400, `with the key ${key}`);
  }
  assert.ok(await hasBook());
});
