import { STATUS_CODES } from "node:http";
import { HTTPException } from "hono/http-exception";

/** An error response as RFC 9457 describes. */
export function problem(status: number, detail: string, headers: Record<string, string> = {}): Response {
  return Response.json(
    { title: STATUS_CODES[status], status, detail },
    { status, headers: { ...headers, "content-type": "application/problem+json" } },
  );
}

export function errorToProblem(error: Error): Response {
  if (error instanceof HTTPException) return problem(error.status, error.message || "The request was refused.");
  console.error(error);
  return problem(500, "Something went wrong on our side.");
}
