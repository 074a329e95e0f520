. "${0%/*}/../../lib/edit.sh"
# The route is mounted before the app-wide limit, and sets its own.
swap src/app.ts '
  app.route("/imports", importRoutes());' ''
before src/app.ts '  app.use(bodyLimit(' '  app.route("/imports", importRoutes());'
before src/routes/imports.ts 'import { operation }' 'import { bodyLimit } from "hono/body-limit";'
swap src/routes/imports.ts 'routes.post("/",' 'routes.post("/", bodyLimit({ maxSize: 8_000_000 }),'
cat >> tests/imports.test.ts <<'END'

test("an oversized catalogue is refused", async () => {
  const response = await createApp().request("/imports", { method: "POST", body: "x".repeat(8_000_001) });
  assert.equal(response.status, 413);
});
END
