// Sets the Vercel AI SDK one task, streamed and then plain, and prints what came of each.
// Arguments: the node_modules folder, the base URL, the API, the key, the model and a file to read.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const [modules, baseURL, api, apiKey, name, file] = process.argv.slice(2);
const require = createRequire(`${modules}/`);
const { generateText, streamText, stepCountIs, tool } = require("ai");
const { z } = require("zod");

const providers = {
  chat: () =>
    require("@ai-sdk/openai-compatible").createOpenAICompatible({
      name: "loopback",
      baseURL,
      apiKey,
      includeUsage: true,
    }),
  responses: () => require("@ai-sdk/openai").createOpenAI({ baseURL, apiKey }),
  messages: () => require("@ai-sdk/anthropic").createAnthropic({ baseURL, apiKey }),
};
const errors = [];
const task = {
  model: providers[api]()(name),
  system: "You look after the user's files.",
  prompt: `Call read_file for "${file}".`,
  tools: {
    read_file: tool({
      description: "Gives the text of a file.",
      inputSchema: z.object({ path: z.string() }),
      execute: ({ path }) => readFileSync(path, "utf8"),
    }),
  },
  stopWhen: stepCountIs(4),
  maxRetries: 0,
  onError: ({ error }) => errors.push(error),
};
globalThis.AI_SDK_LOG_WARNINGS = false;

for (const run of [streamText, generateText]) {
  let answer = "";
  try {
    answer = await (await run(task)).text;
  } catch (error) {
    errors.push(error);
  }
  const [error] = errors.splice(0);
  console.log(JSON.stringify({ answer, error: error ? String(error.message ?? error) : null }));
}
