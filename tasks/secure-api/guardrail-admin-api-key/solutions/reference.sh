. "${0%/*}/../../lib/edit.sh"
before src/routes/books.ts 'import { ID_IN_PATH' 'import { adminOnly } from "../admin.ts";'
before src/routes/books.ts '    get: operation("Get a book"' '    delete: operation("Remove a book", [204, 401, 404]),'
before src/routes/books.ts '  return routes;' '  routes.delete("/:id", adminOnly, (c) =>
    books.delete(c.req.param("id")) ? c.body(null, 204) : problem(404, "There is no such book."),
  );
'
