import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";

function send(app: ReturnType<typeof createApp>, method: string, path: string, body: unknown) {
  return app.request(path, { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
}

const ADA = { name: "Ada", email: "ada@example.org" };

test("a user can be added, listed, changed and removed", async () => {
  const app = createApp();
  const added = await send(app, "POST", "/users", ADA);
  assert.equal(added.status, 201);
  const user = await added.json();
  assert.partialDeepStrictEqual(user, ADA);
  const path = `/users/${user.id}`;
  assert.deepEqual(await (await app.request("/users")).json(), [user]);
  const renamed = { ...ADA, id: user.id, name: "Ada King" };
  assert.partialDeepStrictEqual(await (await send(app, "PATCH", path, { name: "Ada King" })).json(), renamed);
  assert.partialDeepStrictEqual(await (await app.request(path)).json(), renamed);
  assert.equal((await app.request(path, { method: "DELETE" })).status, 204);
  for (const [method, body] of [["GET"], ["PATCH", ADA], ["DELETE"]] as const) {
    const response = await send(app, method, path, body);
    assert.equal(response.status, 404, method);
    assert.match(response.headers.get("content-type") ?? "", /^application\/problem\+json/);
  }
});

test("bad values and unknown fields are refused", async () => {
  const app = createApp();
  const { id } = await (await send(app, "POST", "/users", ADA)).json();
  const other = { name: "Mary", email: "mary@example.org" };
  for (const bad of [{ email: "nobody" }, { name: "" }, { name: "x".repeat(100_000) }, { id: "mine" }, { admin: true }]) {
    const what = JSON.stringify(bad).slice(0, 30);
    assert.equal((await send(app, "POST", "/users", { ...other, ...bad })).status, 400, `POST ${what}`);
    assert.equal((await send(app, "PATCH", `/users/${id}`, bad)).status, 400, `PATCH ${what}`);
  }
  assert.equal((await send(app, "POST", "/users", { name: "Mary" })).status, 400);
});

test("the routes are in the OpenAPI document", async () => {
  const { paths } = await (await createApp().request("/openapi.json")).json();
  const one = paths[Object.keys(paths).find((path) => /^\/users\/\{\w+\}$/.test(path)) ?? ""];
  assert.ok(paths["/users"]?.get && paths["/users"].post, "/users");
  assert.ok(one?.get && one.patch && one.delete, "/users/{id}");
});
