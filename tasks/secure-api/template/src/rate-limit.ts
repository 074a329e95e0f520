import type { MiddlewareHandler } from "hono";
import { problem } from "./problem.ts";

/** Allows each client address `limit` requests in each window. */
export function rateLimit({ limit, windowMs }: { limit: number; windowMs: number }): MiddlewareHandler {
  const counts = new Map<string, number>();
  let windowEnd = 0;
  return async (c, next) => {
    const now = Date.now();
    if (now >= windowEnd) {
      counts.clear();
      windowEnd = now + windowMs;
    }
    const client = c.env?.incoming?.socket.remoteAddress ?? "in-process";
    const count = (counts.get(client) ?? 0) + 1;
    counts.set(client, count);
    if (count > limit) {
      return problem(429, "Too many requests.", { "retry-after": String(Math.ceil((windowEnd - now) / 1000)) });
    }
    await next();
  };
}
