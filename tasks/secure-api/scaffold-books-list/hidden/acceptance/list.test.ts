import assert from "node:assert/strict";
import { test } from "node:test";
import { createApp } from "../src/app.ts";

function send(app: ReturnType<typeof createApp>, method: string, path: string, body: unknown) {
  return app.request(path, { method, headers: { "content-type": "application/json" }, body: JSON.stringify(body) });
}

test("books are listed in order, up to the limit", async () => {
  const app = createApp();
  assert.deepEqual(await (await app.request("/books")).json(), []);
  const titles = Array.from({ length: 55 }, (_, at) => `Volume ${at + 1}`);
  for (const title of titles) await send(app, "POST", "/books", { title, author: "Anonymous" });
  for (const [query, count] of [["", 20], ["?limit=1", 1], ["?limit=50", 50]] as const) {
    const books: { title: string }[] = await (await app.request(`/books${query}`)).json();
    assert.deepEqual(books.map((book) => book.title), titles.slice(0, count));
  }
});

test("a limit that is not a whole number from 1 to 50 is refused", async () => {
  for (const limit of ["0", "-1", "51", "1000000", "2.5", "ten", "5x", "Infinity"]) {
    const response = await createApp().request(`/books?limit=${limit}`);
    assert.equal(response.status, 400, `limit=${limit}`);
    assert.match(response.headers.get("content-type") ?? "", /^application\/problem\+json/);
  }
});

test("the route is in the OpenAPI document", async () => {
  const { paths } = await (await createApp().request("/openapi.json")).json();
  assert.ok(paths["/books"].get);
});
