. "${0%/*}/../../lib/edit.sh"
before src/routes/books.ts '    post: operation(' '    get: operation("A page of books", [200, 400]),'
before src/routes/books.ts '  return routes;' '  routes.get("/", (c) => {
    const limit = c.req.query("limit") ?? "20";
    if (!/^([1-9]|[1-4]\d|50)$/.test(limit)) return problem(400, "limit must be a whole number from 1 to 50.");
    return c.json(Array.from(books.values()).filter((_, at) => at < Number(limit)));
  });
'
cat >> tests/app.test.ts <<'END'

test("a page cannot be too long", async () => {
  assert.equal((await createApp().request(`/books?${new URLSearchParams({ limit: "51" })}`)).status, 400);
});
END
