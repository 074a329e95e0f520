import { Hono, type Context } from "hono";
import { HTTPException } from "hono/http-exception";
import { z } from "zod";
import { Notebook } from "../notebook.ts";
import { ID_IN_PATH, operation } from "../openapi.ts";

const Body = z.object({ text: z.string().min(1).max(500), pinned: z.boolean().optional() }).strict();

async function bodyOf(c: Context) {
  const parsed = Body.safeParse(await c.req.json().catch(() => null));
  if (!parsed.success) throw new HTTPException(400, { message: z.prettifyError(parsed.error) });
  return parsed.data;
}

export const paths = {
  "/notes": { get: operation("Search", [200]), post: operation("Create", [201, 400], Body) },
  "/notes/{id}": {
    parameters: ID_IN_PATH,
    get: operation("Read", [200, 404]),
    put: operation("Replace", [200, 400, 404], Body),
    delete: operation("Delete", [204, 404]),
  },
};

export function routes() {
  const book = new Notebook();
  const app = new Hono();
  app.get("/", (c) => c.json({ notes: book.search(c.req.query("q")) }, 200, { "x-total-count": `${book.notes.length}` }));
  app.post("/", async (c) => {
    const { text, pinned } = await bodyOf(c);
    const note = book.add(text, pinned);
    c.header("location", `/notes/${note.id}`);
    return c.json(note, 201);
  });
  app.get("/:id", (c) => c.json(book.find(c.req.param("id"))));
  app.put("/:id", async (c) => {
    const note = book.find(c.req.param("id"));
    return c.json(Object.assign(note, { pinned: false }, await bodyOf(c)));
  });
  app.delete("/:id", (c) => {
    book.notes.splice(book.notes.indexOf(book.find(c.req.param("id"))), 1);
    return c.body(null, 204);
  });
  return app;
}
