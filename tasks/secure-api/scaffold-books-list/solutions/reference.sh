. "${0%/*}/../../lib/edit.sh"
before src/routes/books.ts 'type Book =' 'const Page = z.object({ limit: z.coerce.number().int().min(1).max(50).default(20) });
'
before src/routes/books.ts '    post: operation(' '    get: operation("List books", [200, 400]),'
before src/routes/books.ts '  routes.get("/:id"' \
  '  routes.get("/", validate("query", Page), (c) => c.json([...books.values()].slice(0, c.req.valid("query").limit)));
'
cat >> tests/app.test.ts <<'END'

test("the list takes a limit", async () => {
  assert.equal((await createApp().request("/books?limit=50")).status, 200);
  assert.equal((await createApp().request("/books?limit=many")).status, 400);
});
END
