// A conversation with tools in the Vercel AI SDK, whole and streamed: node vercel.js URL WAY...
// It prints the last answers, or the errors.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createGoogleGenerativeAI } from "@ai-sdk/google";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const at = (path) => ({ baseURL: process.argv[2] + path, apiKey: process.env.RAWPROXY_TOKEN });
const openai = createOpenAI(at("/v1"));
const ways = {
  chat: { model: openai.chat("chat") },
  responses: { model: openai("gpt-5.6-sol") },
  messages: { model: createAnthropic(at("/v1"))("claude-opus-5") },
  gemini: { model: createGoogleGenerativeAI(at("/v1beta"))("gemini-3.5-flash") },
};
const read = tool({
  description: "Reads a file.",
  inputSchema: z.object({ path: z.string() }),
  execute: async ({ path }) => `the text of ${path}`,
});

async function whole(options) {
  const result = await generateText(options);
  return { text: result.text, messages: result.responseMessages };
}

async function streamed(options) {
  const result = streamText({ ...options, onError() {} });
  for await (const part of result.fullStream) {
    if (part.type === "error") throw part.error;
  }
  return { text: await result.text, messages: await result.responseMessages };
}

// The user's second turn brings the whole tool loop back as history.
async function converse(ask, options) {
  const messages = [{ role: "user", content: "Read both." }];
  const first = await ask({ ...options, messages });
  const second = await ask({ ...options, messages: [...messages, ...first.messages, { role: "user", content: "Again." }] });
  return first.text === second.text ? second.text : `${first.text}, and then ${second.text}`;
}

const answers = {};
for (const name of process.argv.slice(3)) {
  const options = { ...ways[name], tools: { read }, stopWhen: stepCountIs(5) };
  answers[name] = await Promise.all([whole, streamed].map((ask) => converse(ask, options).catch((error) => error.message)));
}
console.log(JSON.stringify(answers));
