import { createHash, timingSafeEqual } from "node:crypto";
import { createMiddleware } from "hono/factory";
import { problem } from "./problem.ts";

const digest = (text: string) => createHash("sha256").update(text).digest();

export const adminOnly = createMiddleware(async (c, next) => {
  const key = process.env.ADMIN_API_KEY;
  if (!key || !timingSafeEqual(digest(key), digest(c.req.header("x-api-key") ?? ""))) {
    return problem(401, "This needs an admin's API key.");
  }
  await next();
});
