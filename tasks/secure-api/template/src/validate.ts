import { validator } from "hono/validator";
import { z } from "zod";
import { problem } from "./problem.ts";

/** Checks one part of a request. The handler reads the result with `c.req.valid(target)`. */
export function validate<Target extends "json" | "query" | "param", Value>(target: Target, schema: z.ZodType<Value>) {
  return validator(target, (input) => {
    const result = schema.safeParse(input);
    return result.success ? result.data : problem(400, z.prettifyError(result.error));
  });
}
