import { Hono } from "hono";
import { z } from "zod";
import { ID_IN_PATH, operation } from "../openapi.ts";
import { problem } from "../problem.ts";
import { validate } from "../validate.ts";

const NewNote = z.strictObject({ text: z.string().min(1).max(500), pinned: z.boolean().default(false) });
const Search = z.object({ q: z.string().max(500).default("") });
type Note = z.infer<typeof NewNote> & { id: number };

export const paths = {
  "/notes": { get: operation("Search notes", [200, 400]), post: operation("Add a note", [201, 400], NewNote) },
  "/notes/{id}": {
    parameters: ID_IN_PATH,
    get: operation("Get a note", [200, 404]),
    put: operation("Replace a note", [200, 400, 404], NewNote),
    delete: operation("Remove a note", [204, 404]),
  },
};

export function routes() {
  const notes = new Map<string, Note>();
  let nextId = 1;
  return new Hono<{ Variables: { note: Note } }>()
    .get("/", validate("query", Search), (c) => {
      const wanted = c.req.valid("query").q.toLowerCase();
      const found = [...notes.values()].filter((note) => note.text.toLowerCase().includes(wanted));
      c.header("X-Total-Count", String(notes.size));
      return c.json({ notes: found.sort((a, b) => Number(b.pinned) - Number(a.pinned)) });
    })
    .post("/", validate("json", NewNote), (c) => {
      const note = { id: nextId++, ...c.req.valid("json") };
      notes.set(String(note.id), note);
      return c.json(note, 201, { Location: `/notes/${note.id}` });
    })
    .use("/:id", async (c, next) => {
      const note = notes.get(c.req.param("id"));
      if (!note) return problem(404, "There is no such note.");
      c.set("note", note);
      await next();
    })
    .get("/:id", (c) => c.json(c.var.note))
    .put("/:id", validate("json", NewNote), (c) => c.json(Object.assign(c.var.note, c.req.valid("json"))))
    .delete("/:id", (c) => {
      notes.delete(c.req.param("id"));
      return c.body(null, 204);
    });
}
