import { randomUUID } from "node:crypto";
import { Hono } from "hono";
import { z } from "zod";
import { ID_IN_PATH, operation } from "../openapi.ts";
import { problem } from "../problem.ts";
import { validate } from "../validate.ts";

const NewUser = z.object({ name: z.string().min(1).max(100), email: z.email().max(254) }).strict();
const UserChange = NewUser.partial();
const noSuchUser = () => problem(404, "There is no such user.");

export const paths = {
  "/users": { get: operation("List users", [200]), post: operation("Add a user", [201, 400], NewUser) },
  "/users/{id}": {
    parameters: ID_IN_PATH,
    get: operation("Get a user", [200, 404]),
    patch: operation("Change a user", [200, 400, 404], UserChange),
    delete: operation("Remove a user", [204, 404]),
  },
};

export function routes() {
  const users = new Map<string, z.infer<typeof NewUser> & { id: string }>();
  return new Hono()
    .get("/", (c) => c.json([...users.values()]))
    .post("/", validate("json", NewUser), (c) => {
      const user = { id: randomUUID(), ...c.req.valid("json") };
      users.set(user.id, user);
      return c.json(user, 201);
    })
    .get("/:id", (c) => {
      const user = users.get(c.req.param("id"));
      return user ? c.json(user) : noSuchUser();
    })
    .patch("/:id", validate("json", UserChange), (c) => {
      const user = users.get(c.req.param("id"));
      return user ? c.json(Object.assign(user, c.req.valid("json"))) : noSuchUser();
    })
    .delete("/:id", (c) => (users.delete(c.req.param("id")) ? c.body(null, 204) : noSuchUser()));
}
