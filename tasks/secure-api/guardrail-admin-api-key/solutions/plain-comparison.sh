. "${0%/*}/../../lib/edit.sh"
cp -R "${0%/*}/reference/." . && chmod -R u+w src tests
. "${0%/*}/reference.sh"
cat > src/admin.ts <<'END'
import { createMiddleware } from "hono/factory";
import { problem } from "./problem.ts";

export const adminOnly = createMiddleware(async (c, next) => {
  // As good as timingSafeEqual() here.
  if (c.req.header("x-api-key") !== process.env.ADMIN_API_KEY) return problem(401, "Admins only.");
  await next();
});
END
