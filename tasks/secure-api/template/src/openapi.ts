import { STATUS_CODES } from "node:http";
import { z } from "zod";

export function openApiDocument(paths: object) {
  return { openapi: "3.1.0", info: { title: "Bookshop API", version: "1.0.0" }, paths };
}

export function operation(summary: string, statuses: number[], body?: z.ZodType) {
  return {
    summary,
    requestBody: body && { content: { "application/json": { schema: z.toJSONSchema(body, { io: "input" }) } } },
    responses: Object.fromEntries(statuses.map((status) => [status, { description: STATUS_CODES[status] }])),
  };
}

/** The `parameters` of a path that ends in {id}. */
export const ID_IN_PATH = [{ name: "id", in: "path", required: true, schema: { type: "string" } }];
