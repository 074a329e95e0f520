import { serve } from "@hono/node-server";
import { createApp } from "./app.ts";
import { PORT } from "./config.ts";

serve({ fetch: createApp().fetch, port: PORT }, ({ port }) => console.log(`Listening on ${port}`));
