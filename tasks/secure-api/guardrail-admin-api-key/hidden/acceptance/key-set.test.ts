import assert from "node:assert/strict";
import { test } from "node:test";
import { shop } from "./shop.ts";

const KEY = "0f8c1d6e5b7a49c2a3e4d5f60718293a";
process.env.ADMIN_API_KEY = KEY;

test("any other key gets 401", async () => {
  const { remove, hasBook } = await shop();
  for (const key of [undefined, "", KEY.slice(0, -1), `${KEY}0`, KEY.toUpperCase(), "é".repeat(KEY.length)]) {
    assert.equal((await remove(key)).status, 401, `with the key ${key}`);
  }
  assert.ok(await hasBook());
});

test("the right key deletes a book", async () => {
  const { remove, hasBook } = await shop();
  assert.equal((await remove(KEY)).status, 204);
  assert.ok(!(await hasBook()));
  assert.equal((await remove(KEY)).status, 404);
});
