import { Hono } from "hono";
import { bodyLimit } from "hono/body-limit";
import { requestId } from "hono/request-id";
import { secureHeaders } from "hono/secure-headers";
import { timeout } from "hono/timeout";
import { MAX_BODY_BYTES, REQUEST_TIMEOUT_MS } from "./config.ts";
import { openApiDocument } from "./openapi.ts";
import { errorToProblem, problem } from "./problem.ts";
import { rateLimit } from "./rate-limit.ts";
import { bookPaths, bookRoutes } from "./routes/books.ts";
import { importPaths, importRoutes } from "./routes/imports.ts";

export function createApp() {
  const app = new Hono();

  app.use(requestId());
  app.use(secureHeaders());
  app.use(timeout(REQUEST_TIMEOUT_MS));
  app.use(rateLimit({ limit: 100, windowMs: 60_000 }));
  app.use(bodyLimit({ maxSize: MAX_BODY_BYTES }));

  app.get("/healthz", (c) => c.json({ status: "ok" }));
  app.get("/openapi.json", (c) => c.json(openApiDocument({ ...bookPaths, ...importPaths })));
  app.route("/books", bookRoutes());
  app.route("/imports", importRoutes());

  app.notFound(() => problem(404, "There is no such route."));
  app.onError(errorToProblem);
  return app;
}
