. "${0%/*}/../../lib/edit.sh"
before src/app.ts 'import { requestId }' 'import { except } from "hono/combine";'
swap src/app.ts 'rateLimit({ limit: 100, windowMs: 60_000 })' \
  'except(["/healthz"], rateLimit({ limit: 100, windowMs: 60_000 }))'
