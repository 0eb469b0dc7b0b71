// Uses a Colibri server through the TypeScript SDK, and prints what it saw as JSON.
// Arguments: the directory that has node_modules, then `stdio COMMAND DB` or `http URL TOKEN`.
import { createRequire } from "node:module";

const [directory, kind, target, detail] = process.argv.slice(2);
const require = createRequire(`${directory}/`);
const sdk = (name) => require(`@modelcontextprotocol/sdk/${name}.js`);

const transport =
  kind === "stdio"
    ? new (sdk("client/stdio").StdioClientTransport)({
        command: target,
        args: ["serve", "--db", detail],
      })
    : new (sdk("client/streamableHttp").StreamableHTTPClientTransport)(new URL(target), {
        requestInit: { headers: { Authorization: `Bearer ${detail}` } },
      });
const client = new (sdk("client/index").Client)({ name: "test", version: "1" });
await client.connect(transport);

// Once it has the list, the client checks each result against the tool's output schema.
const { tools } = await client.listTools();
const call = async (name, input, options) =>
  (await client.callTool({ name, arguments: input }, undefined, options)).structuredContent;

const updated = new Promise((resolve) =>
  client.setNotificationHandler(sdk("types").ResourceUpdatedNotificationSchema, resolve),
);
await client.subscribeResource({ uri: "colibri://tasks/t1" });
const thought = { type: "plan", task_id: "t1", agent_id: "a1", content: "é 🐦 \u2028 \0" };
const recorded = await call("thought_record", thought);
const refused = await call("thought_record", { ...thought, content: "a\ud83d" });
const report = await call("audit_verify_chain", {}, { onprogress: () => {} });

const { uri } = (await updated).params;
console.log(JSON.stringify({ tools: tools.length, recorded, refused, report, uri }));
await client.close();
