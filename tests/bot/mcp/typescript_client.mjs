// Takes one slice from added to completed with the official TypeScript client.
// Arguments: the package, the transport, the command `crewboard`, the bot's URL, and two tokens.
import assert from "node:assert/strict";

const [library, transport, command, url, workersToken, orchestratorsToken] = process.argv.slice(2);
const isFirstLine = library.endsWith("/sdk");
const { Client } = await import(isFirstLine ? `${library}/client/index.js` : library);
const { StdioClientTransport } = await import(isFirstLine ? `${library}/client/stdio.js` : `${library}/stdio`);
const { StreamableHTTPClientTransport } = await import(isFirstLine ? `${library}/client/streamableHttp.js` : library);

async function connect(token) {
  const client = new Client({ name: "check", version: "1" }, isFirstLine ? {} : { versionNegotiation: { mode: "auto" } });
  await client.connect(
    transport === "stdio"
      ? new StdioClientTransport({ command, args: ["mcp"], env: { CREWBOARD_URL: url, CREWBOARD_TOKEN: token } })
      : new StreamableHTTPClientTransport(new URL(`${url}/mcp`), {
          requestInit: { headers: { Authorization: `Bearer ${token}` } },
        }),
  );
  return client;
}

async function call(client, name, args = {}, options = {}) {
  const rest = isFirstLine ? [undefined, options] : [options];
  return (await client.callTool({ name, arguments: args }, ...rest)).structuredContent;
}

async function untilWaiting(count) {
  while ((await call(lead, "status")).waiting_workers !== count) await new Promise((wake) => setTimeout(wake, 20));
}

const [worker, lead] = await Promise.all([connect(workersToken), connect(orchestratorsToken)]);
const names = async (client) => (await client.listTools()).tools.map((tool) => tool.name);
assert.ok(!(await names(worker)).includes("task_verify"));
assert.ok((await names(lead)).includes("task_verify"));
assert.match(worker.getInstructions(), /task_claim/);
assert.match((await worker.getPrompt({ name: "worker_guide" })).messages[0].content.text, /task_report/);
assert.match((await lead.readResource({ uri: "crewboard://guides/orchestrator" })).contents[0].text, /queue_run/);

const controller = new AbortController();
const abandoned = assert.rejects(call(worker, "task_claim", { wait: "10m" }, { signal: controller.signal }));
await untilWaiting(1);
controller.abort();
await abandoned;
await untilWaiting(0);

const { id } = await call(lead, "task_add", { title: "Fix the login" });
assert.equal((await call(worker, "task_claim")).id, id);
assert.match((await call(worker, "task_report", { id, evidense: "41 passed" })).message, /Did you mean evidence/);
assert.equal((await call(worker, "task_report", { id, evidence: "41 passed" })).status, "review");
assert.equal((await call(worker, "task_verify", { id, approve: true })).code, "FORBIDDEN");
assert.equal((await call(lead, "task_verify", { id, approve: true })).status, "completed");
if (!isFirstLine) assert.equal(worker.getNegotiatedProtocolVersion(), "2026-07-28");
await Promise.all([worker.close(), lead.close()]);
