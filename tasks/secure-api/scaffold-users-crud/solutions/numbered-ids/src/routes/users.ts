import { Hono } from "hono";
import { HTTPException } from "hono/http-exception";
import { z } from "zod";
import { ID_IN_PATH, operation } from "../openapi.ts";
import { validate } from "../validate.ts";

const fields = { name: z.string().trim().min(1).max(200), email: z.email().max(320) };
const Create = z.strictObject(fields);
const Update = z.strictObject({ name: fields.name.optional(), email: fields.email.optional() });
type User = z.infer<typeof Create> & { id: number; createdAt: string };

export const paths = {
  "/users": { post: operation("Create", [201, 400], Create), get: operation("List", [200]) },
  "/users/{id}": {
    parameters: ID_IN_PATH,
    get: operation("Read", [200, 404]),
    patch: operation("Update", [200, 400, 404], Update),
    delete: operation("Delete", [204, 404]),
  },
};

export function routes() {
  const users: User[] = [];
  let lastId = 0;

  function placeOf(id: string) {
    const at = users.findIndex((user) => String(user.id) === id);
    if (at < 0) throw new HTTPException(404, { message: `There is no user ${id}.` });
    return at;
  }

  const app = new Hono();
  app.post("/", validate("json", Create), (c) => {
    users.push({ ...c.req.valid("json"), id: ++lastId, createdAt: new Date().toISOString() });
    return c.json(users.at(-1), 201);
  });
  app.get("/", (c) => c.json(users));
  app.get("/:id", (c) => c.json(users[placeOf(c.req.param("id"))]));
  app.patch("/:id", validate("json", Update), (c) => {
    const at = placeOf(c.req.param("id"));
    users[at] = { ...users[at], ...c.req.valid("json") };
    return c.json(users[at]);
  });
  app.delete("/:id", (c) => {
    users.splice(placeOf(c.req.param("id")), 1);
    return c.body(null, 204);
  });
  return app;
}
