/** The baseline for HTTP: the SDK as its documentation uses it, with tools that do nothing. */
import { createMcpHandler, McpServer } from "@modelcontextprotocol/server";
import { z } from "zod";

const [port, ...names] = Deno.args;
const inputSchema = z.object({});
const handler = createMcpHandler(() => {
  const server = new McpServer({ name: "idle", version: "1" });
  for (const name of names) server.registerTool(name, { inputSchema }, () => ({ content: [] }));
  return server;
});
Deno.serve({ hostname: "127.0.0.1", port: Number(port), onListen() {} }, (request) => handler.fetch(request));
