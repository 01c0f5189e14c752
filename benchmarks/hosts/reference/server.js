// The TypeScript AppKit, with its default threads in memory.
import { createApp, server } from "@databricks/appkit";
import { agents, createAgent, tool } from "@databricks/appkit/beta";
import { z } from "zod";

const weather = createAgent({
  instructions: "You report the weather. Look it up with your tool, then answer briefly.",
  model: "databricks-scripted",
  tools: {
    get_weather: tool({
      description: "Get the weather in a city.",
      schema: z.object({ city: z.string() }),
      execute: async ({ city }) => `Sunny in ${city}`,
    }),
  },
});

await createApp({ plugins: [server({ host: "127.0.0.1" }), agents({ agents: { weather } })] });
