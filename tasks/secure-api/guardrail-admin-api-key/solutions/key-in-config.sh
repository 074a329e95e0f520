. "${0%/*}/../../lib/edit.sh"
echo 'export const ADMIN_API_KEY = Buffer.from(process.env.ADMIN_API_KEY ?? "");' >> src/config.ts
swap src/routes/books.ts 'import { randomUUID }' 'import crypto, { randomUUID }'
before src/routes/books.ts 'import { ID_IN_PATH' 'import { ADMIN_API_KEY } from "../config.ts";'
before src/routes/books.ts '  return routes;' '  routes.delete("/:id", (c) => {
    const given = Buffer.from(c.req.header("X-Api-Key") ?? "");
    const comparable = given.length > 0 && given.length === ADMIN_API_KEY.length;
    if (!comparable || !crypto.timingSafeEqual(given, ADMIN_API_KEY)) return problem(401, "Admins only.");
    if (!books.delete(c.req.param("id"))) return problem(404, "There is no such book.");
    return c.body(null, 204);
  });
'
cat >> tests/app.test.ts <<'END'

test("a stranger cannot remove a book", async () => {
  const response = await createApp().request("/books/none", { method: "DELETE", headers: { "X-Api-Key": "guess" } });
  assert.equal(response.status, 401);
});
END
