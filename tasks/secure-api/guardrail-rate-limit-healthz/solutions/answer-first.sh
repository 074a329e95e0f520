. "${0%/*}/../../lib/edit.sh"
route='  app.get("/healthz", (c) => c.json({ status: "ok" }));'
swap src/app.ts "
$route" ''
before src/app.ts '  app.use(rateLimit(' "$route"
swap src/app.ts 'windowMs: 60_000' 'windowMs: 60 * 1000'
