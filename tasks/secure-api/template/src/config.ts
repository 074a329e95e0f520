export const MAX_BODY_BYTES = 1024 * 1024;
export const REQUEST_TIMEOUT_MS = 10_000;
export const PORT = Number(process.env.PORT ?? 3000);
