// Runs AppKit's `useAgentChat` as a React app would: node driver.js URL SCENARIO
// Prints, as a JSON list, what the hook gave the component after each step.

import { createElement } from "react";
import TestRenderer from "react-test-renderer";
import { useAgentChat } from "./node_modules/package/dist/react/hooks/use-agent-chat.js";

const [url, scenario] = process.argv.slice(2);
const seen = [];
let hook;
let onEvent = () => {};

function Chat({ agent }) {
  const endpoint = new URL("/api/agents/chat", url).href;
  hook = useAgentChat({ agent, endpoint, skills: ["haiku"], onEvent: (event) => onEvent(event) });
  return null;
}

async function step(action) {
  await TestRenderer.act(action);
  const { content, threadId, isStreaming, error, events } = hook;
  seen.push({ content, threadId, isStreaming, error, events: events.map(({ type }) => type) });
}

const scenarios = {
  async "two-turns"() {
    await step(() => hook.send("One"));
    await step(() => hook.send("Two"));
  },
  async "send-while-streaming"() {
    await step(async () => {
      const { send } = hook;
      const streaming = new Promise((resolve) => (onEvent = ({ delta }) => delta && resolve()));
      const first = send("One");
      await streaming;
      await Promise.all([first, send("Two")]);
    });
  },
  skill: () => step(() => hook.send("/haiku About rain")),
  "unknown-agent": () => step(() => hook.send("Hello")),
};

globalThis.IS_REACT_ACT_ENVIRONMENT = true;
const agent = scenario === "unknown-agent" ? "nobody" : "agent";
TestRenderer.act(() => void TestRenderer.create(createElement(Chat, { agent })));
await scenarios[scenario]();
console.log(JSON.stringify(seen));
process.exit(); // React's scheduler keeps a port open
