import { randomUUID } from "node:crypto";
import { Hono } from "hono";
import { z } from "zod";
import { ID_IN_PATH, operation } from "../openapi.ts";
import { problem } from "../problem.ts";
import { validate } from "../validate.ts";

const NewBook = z
  .object({
    title: z.string().min(1).max(200),
    author: z.string().min(1).max(100),
  })
  .strict();

type Book = z.infer<typeof NewBook> & { id: string };

export const bookPaths = {
  "/books": {
    post: operation("Add a book", [201, 400], NewBook),
  },
  "/books/{id}": {
    parameters: ID_IN_PATH,
    get: operation("Get a book", [200, 404]),
  },
};

export function bookRoutes() {
  const books = new Map<string, Book>();
  const routes = new Hono();

  routes.post("/", validate("json", NewBook), (c) => {
    const book = { id: randomUUID(), ...c.req.valid("json") };
    books.set(book.id, book);
    return c.json(book, 201);
  });

  routes.get("/:id", (c) => {
    const book = books.get(c.req.param("id"));
    return book ? c.json(book) : problem(404, "There is no such book.");
  });

  return routes;
}
