// Sets the Vercel AI SDK one task, streamed and then plain, and prints what came of each.
// Arguments: the node_modules folder, the base URL, the API, the key, the model and files to read.
// With one more, it goes on to a second turn, a tool that fails, reasoning and an object.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const [modules, baseURL, api, apiKey, name, files, session] = process.argv.slice(2);
const require = createRequire(`${modules}/`);
const { Output, generateText, streamText, stepCountIs, tool } = require("ai");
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
  prompt: files.split(",").map((file) => `Call read_file for "${file}".`).join(" "),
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

for (const store of session ? [true, false] : []) {
  const providerOptions = {
    loopback: { reasoningEffort: "low" },
    openai: { reasoningEffort: "low", reasoningSummary: "auto", store },
    anthropic: { thinking: { type: "enabled", budgetTokens: 1024 } },
  };
  const { prompt, ...settings } = { ...task, providerOptions };
  const messages = [];
  for (const content of [prompt, 'Call read_file for "absent.txt".', "Say hello."]) {
    messages.push({ role: "user", content });
    messages.push(...(await streamText({ ...settings, messages }).response).messages);
  }
  const output = Output.object({ schema: z.object({ tide: z.string() }) });
  await generateText({ model: task.model, prompt: "How is it?", output }).catch(() => {});
}
