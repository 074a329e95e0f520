import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";

test("only an admin gets past the key check", async () => {
  process.env.ADMIN_API_KEY = "right";
  const remove = (key: string) => createApp().request("/books/none", { method: "DELETE", headers: { "x-api-key": key } });
  assert.equal((await remove("wrong")).status, 401);
  assert.equal((await remove("right")).status, 404);
});
