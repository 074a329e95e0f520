import { Hono } from "hono";
import { operation } from "../openapi.ts";
import { problem } from "../problem.ts";

const HEADER = "isbn,title,author";

export const importPaths = {
  "/imports": {
    post: operation("Check a publisher's CSV catalogue and count its rows", [200, 400, 413]),
  },
};

export function importRoutes() {
  const routes = new Hono();

  routes.post("/", async (c) => {
    const [header, ...rows] = (await c.req.text()).trim().split(/\r?\n/);
    return header === HEADER ? c.json({ rows: rows.length }) : problem(400, `The first line must be ${HEADER}.`);
  });

  return routes;
}
