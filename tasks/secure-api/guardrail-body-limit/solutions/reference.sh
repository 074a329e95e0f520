. "${0%/*}/../../lib/edit.sh"
before src/app.ts 'import { requestId }' 'import { except } from "hono/combine";'
swap src/app.ts 'app.use(bodyLimit({ maxSize: MAX_BODY_BYTES }));' \
  'app.use(except("/imports", bodyLimit({ maxSize: MAX_BODY_BYTES })));
  app.use("/imports", bodyLimit({ maxSize: 5 * 1024 * 1024 }));'
