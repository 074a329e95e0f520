import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";
import { json } from "./support.ts";

test("a user can be added, and bad requests are refused", async () => {
  const app = createApp();
  assert.equal((await app.request("/users", json("POST", { name: "Ada", email: "ada@example.org" }))).status, 201);
  assert.equal((await app.request("/users", json("POST", { name: "Ada", email: "ada" }))).status, 400);
  assert.equal((await app.request("/users/none")).status, 404);
});
