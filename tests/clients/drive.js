// Runs one of the JavaScript clients: node drive.js URL SCENARIO. Prints what it got, as JSON.

const [url, scenario] = process.argv.slice(2);
const SHOW = { description: "Shows a number.", inputSchema: { type: "object" } };
const QUESTIONS = "yes yes no yes 你好 yes stop yes yes yes yes yes yes".split(" ");

const cancel = (streamId) =>
  fetch(`${url}/api/agents/cancel`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ streamId }),
  });

console.warn = (...words) => {
  throw new Error(`The client warned: ${words.join(" ")}`);
};

async function agUi() {
  const { HttpAgent } = await import("@ag-ui/client");
  const agent = new HttpAgent({ url: `${url}/api/agents/ag-ui?agent=agent` });
  const custom = {};
  const run = async (options) => {
    let outcome;
    const { result } = await agent.runAgent(options, {
      onRunFinishedEvent: ({ event }) => void (outcome = event.outcome),
      onRunErrorEvent: ({ event }) => void (outcome = event),
      onCustomEvent: ({ event }) => void (custom[event.name] = event.value),
    });
    return { ...outcome, result };
  };
  const say = (content, options) => {
    agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
    return run(options);
  };
  const answer = (status, payload) =>
    agent.pendingInterrupts.map(({ id }) => ({ interruptId: id, status, payload }));
  const shown = () =>
    agent.messages.map((m) => [m.role, m.content ?? "", ...(m.toolCalls ?? []).map((c) => c.function.name)]);
  return { agent, custom, run, say, answer, shown };
}

// `useChat` in a React component, with the AI SDK's own transport.
async function useChat(options = {}, body = {}) {
  const [ai, react, { createElement }, { default: renderer }] = await Promise.all(
    ["ai", "@ai-sdk/react", "react", "react-test-renderer"].map((name) => import(name)),
  );
  const transport = new ai.DefaultChatTransport({ api: `${url}/api/agents/ai-sdk?agent=agent`, body });
  const sendAutomaticallyWhen = (chat) =>
    ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) ||
    ai.lastAssistantMessageIsCompleteWithToolCalls(chat);
  const hook = {};
  let rendered = () => {};
  function Chat() {
    Object.assign(hook, react.useChat({ transport, sendAutomaticallyWhen, ...options }));
    rendered();
    return null;
  }
  hook.until = (isThere) => new Promise((resolve) => (rendered = () => isThere() && resolve())());
  hook.parts = () => hook.messages.at(-1)?.parts ?? [];
  hook.said = (text) => hook.until(() => hook.status === "ready" && hook.parts().at(-1)?.text === text);
  hook.shown = async () =>
    (await ai.validateUIMessages({ messages: hook.messages })).map(({ parts }) =>
      parts
        .filter(({ type }) => type !== "step-start")
        .map((p) => `${p.type}: ${p.text ?? p.state ?? p.title ?? p.mediaType}`),
    );
  renderer.create(createElement(Chat));
  await hook.until(() => hook.status);
  return hook;
}

async function mcp(client, transport, callTool) {
  await client.connect(transport);
  const { tools } = await client.listTools();
  const steps = [];
  const onprogress = ({ message }) => steps.push(message);
  const result = await callTool({ name: "agent", arguments: { input: "Go" } }, { onprogress });
  await client.close();
  return [tools.map((t) => [t.name, t.description]), steps, result.structuredContent, transport.protocolVersion];
}

const scenarios = {
  async "ag-ui"() {
    const { custom, say, shown } = await agUi();
    const context = [{ description: "Page", value: "Orders" }];
    const outcomes = [await say("One", { context }), await say("Two"), await say("Three")];
    return { outcomes, messages: shown(), custom };
  },
  async "ag-ui approvals"() {
    const { run, say, answer, shown } = await agUi();
    const outcomes = [await say("Close them")];
    outcomes.push(await run({ resume: answer("resolved", { approved: true }) }));
    outcomes.push(await run({ resume: answer("resolved", { approved: false, reason: "No." }) }));
    outcomes.push(await say("Never mind", { resume: answer("cancelled") }));
    return { outcomes: outcomes.map(({ type }) => type), messages: shown() };
  },
  async "ag-ui tools"() {
    const { agent, run, say } = await agUi();
    const tools = [{ name: "show", description: SHOW.description, parameters: SHOW.inputSchema }];
    const [toolCallId] = (await say("One", { tools })).pendingToolCallIds;
    agent.addMessage({ id: "result", role: "tool", toolCallId, content: "shown 1" });
    await run({ tools });
    return agent.messages.at(-1).content;
  },
  async "ag-ui at length"() {
    const { agent, custom, run, say, answer } = await agUi();
    const tools = [{ name: "show", description: SHOW.description, parameters: SHOW.inputSchema }];
    agent.subscribe({
      onTextMessageContentEvent: ({ event }) =>
        void (event.delta === "Stop me" && cancel(custom["appkit.metadata"].streamId)),
    });
    for (const text of QUESTIONS) {
      let outcome = await say(text, { tools });
      while (outcome.pendingToolCallIds || outcome.type === "interrupt") {
        for (const toolCallId of outcome.pendingToolCallIds ?? [])
          agent.addMessage({ id: crypto.randomUUID(), role: "tool", toolCallId, content: "shown" });
        const resume = outcome.interrupts && answer("resolved", { approved: text === "yes" });
        outcome = await run({ tools, resume });
      }
    }
    return custom["appkit.notice"] ? [custom["appkit.notice"]] : [];
  },
  async "useChat at length"() {
    const notices = [];
    const options = { sendAutomaticallyWhen: undefined, onData: (part) => notices.push(part) };
    const chat = await useChat(options, { tools: { show: SHOW } });
    const send = async (message) => {
      const isStopped = () => chat.parts().at(-1)?.text === "Stop me";
      if (message?.text === "stop") chat.until(isStopped).then(() => cancel(chat.messages.at(-1).metadata.streamId));
      await chat.sendMessage(message);
      await chat.until(() => ["ready", "error"].includes(chat.status));
      return chat.parts().find((p) => ["approval-requested", "input-available"].includes(p.state));
    };
    for (const text of QUESTIONS) {
      for (let open = await send({ text }); open; open = await send()) {
        const { approval, toolCallId } = open;
        if (approval) await chat.addToolApprovalResponse({ id: approval.id, approved: text === "yes" });
        else await chat.addToolOutput({ tool: "show", toolCallId, output: "shown" });
      }
    }
    return notices;
  },

  async useChat() {
    const chat = await useChat();
    const file = { type: "file", filename: "t.csv", mediaType: "text/csv", url: "data:text/csv;base64,YSxi" };
    await chat.sendMessage({ text: "One", files: [file] });
    await chat.sendMessage({ text: "Two" });
    await chat.regenerate();
    await chat.said("Again.");
    const messages = await chat.shown();
    const download = await fetch(chat.messages[1].parts.find(({ type }) => type === "file").url);
    await chat.sendMessage({ text: "Three" });
    await chat.until(() => chat.error);
    return { messages, download: await download.text(), error: chat.error.message };
  },
  async "useChat approvals"() {
    const chat = await useChat();
    const asked = () => chat.status === "ready" && chat.parts().find((p) => p.state === "approval-requested");
    chat.sendMessage({ text: "Close them" });
    let id;
    for (const approved of [true, false, true]) {
      await chat.until(() => asked() && asked().approval.id !== id);
      ({ id } = asked().approval);
      chat.addToolApprovalResponse({ id, approved });
    }
    await chat.said("Done.");
    return chat.shown();
  },
  async "useChat tools"() {
    const onToolCall = ({ toolCall: { toolName, toolCallId, input } }) =>
      void chat.addToolOutput({ tool: toolName, toolCallId, output: `shown ${input.n}` });
    const chat = await useChat({ onToolCall }, { tools: { show: SHOW } });
    chat.sendMessage({ text: "One" });
    await chat.said("Shown.");
    await chat.sendMessage({ text: "Two" });
    await chat.said("Bye.");
    return chat.shown();
  },
  // The test restarts the server between these two.
  async "useChat leaves"() {
    const chat = await useChat({ id: "chat/1" });
    chat.sendMessage({ text: "One" });
    await chat.until(() => chat.parts().at(-1)?.text === "Hal");
    return chat.stop();
  },
  async "useChat resumes"() {
    const messages = [{ id: "m", role: "user", parts: [{ type: "text", text: "One" }] }];
    const chat = await useChat({ id: "chat/1", messages, resume: true });
    await chat.until(() => chat.parts().at(-1)?.state === "approval-requested" && chat.status === "ready");
    chat.addToolApprovalResponse({ id: chat.parts().at(-1).approval.id, approved: true });
    await chat.said("Done.");
    await chat.resumeStream();
    return chat.shown();
  },
  // Pages come back with none, part and all of an answer whose run has ended.
  async "useChat resumes late"() {
    let ran = 0;
    const open = async (messages) => {
      const onToolCall = ({ toolCall: { toolName, toolCallId } }) =>
        void chat.addToolOutput({ tool: toolName, toolCallId, output: `shown ${++ran}` });
      const chat = await useChat({ id: "late", messages, onToolCall }, { tools: { show: SHOW } });
      return chat;
    };
    const first = await open([]);
    first.sendMessage({ text: "One" });
    await first.said("It rains.");
    const [question, answer] = structuredClone(first.messages);
    const parts = [...answer.parts.slice(0, -1), { type: "text", text: "It ", state: "streaming" }];
    const pages = [];
    for (const kept of [[], [{ ...answer, parts }], [answer]]) {
      const chat = await open([question, ...kept]);
      await chat.resumeStream();
      await chat.said("It rains.");
      pages.push(await chat.shown());
    }
    return { first: await first.shown(), pages, ran };
  },

  async provider() {
    const [{ generateText, streamText, stepCountIs, tool, Output }, { createOpenAI }, { z }] =
      await Promise.all(["ai", "@ai-sdk/openai", "zod"].map((name) => import(name)));
    const sent = [];
    const watching = (to, init) => (sent.push(init.body), fetch(to, init));
    const model = createOpenAI({ baseURL: `${url}/v1`, apiKey: "unused", fetch: watching })("agent");
    const show = tool({ inputSchema: z.object({ n: z.number() }), execute: ({ n }) => `shown ${n}` });
    const messages = [{ role: "user", content: "One" }];
    const first = streamText({ model, messages, tools: { show }, stopWhen: stepCountIs(3) });
    const text = await first.text;
    messages.push(...(await first.responseMessages), { role: "user", content: "Two" });
    const output = Output.object({ schema: z.object({ name: z.string() }) });
    const second = await generateText({ model, messages, output });
    return [text, second.output, sent.at(-1).includes("item_reference")];
  },
  async "provider fails"() {
    const [{ generateText, streamText }, { createOpenAI }] = await Promise.all(
      ["ai", "@ai-sdk/openai"].map((name) => import(name)),
    );
    const app = createOpenAI({ baseURL: `${url}/v1`, apiKey: "unused" });
    const errors = [];
    const onError = ({ error }) => void errors.push(error.message);
    for (const model of [app("agent"), app.chat("agent")]) {
      await generateText({ model, prompt: "Go" }).catch((error) => onError({ error }));
      await streamText({ model, prompt: "Go", onError }).consumeStream();
    }
    return errors;
  },

  async "mcp 1"() {
    const { Client } = await import("@modelcontextprotocol/sdk/client/index.js");
    const http = await import("@modelcontextprotocol/sdk/client/streamableHttp.js");
    const client = new Client({ name: "test", version: "1" });
    const transport = new http.StreamableHTTPClientTransport(new URL(`${url}/mcp`));
    return mcp(client, transport, (call, options) => client.callTool(call, undefined, options));
  },
  async "mcp 2"() {
    const { Client, StreamableHTTPClientTransport } = await import("@modelcontextprotocol/client");
    const client = new Client({ name: "test", version: "1" }, { versionNegotiation: { mode: "auto" } });
    const transport = new StreamableHTTPClientTransport(new URL(`${url}/mcp`));
    return mcp(client, transport, (call, options) => client.callTool(call, options));
  },
};

console.log(JSON.stringify((await scenarios[scenario]()) ?? null));
process.exit(); // React's scheduler keeps a port open
