import assert from "node:assert/strict";
import { Client } from "@modelcontextprotocol/client";
import { InMemoryTransport } from "@modelcontextprotocol/server";
import * as fc from "fast-check";
import { CODES, type ErrorCode } from "../../src/errors/codes.ts";
import { BrokerError } from "../../src/errors/error.ts";
import { localCaller } from "../../src/identity/caller.ts";
import { type Claims, Handles } from "../../src/inference/handles.ts";
import { createServer } from "../../src/mcp/server.ts";
import { Agent } from "../rig/agent.ts";

const LOCAL = localCaller("stdio");
const CLAIMS: Claims = { node: "gpu1", id: "reservation-a", exp: 2_000_000_000, scope: "reserve" };
const handles = new Handles(() => ["secret"]);

Deno.test("no change to any character of a handle is accepted", () => {
  fc.assert(
    fc.property(
      fc.string({ unit: "binary", maxLength: 8 }),
      fc.string({ unit: "binary", maxLength: 1 }),
      (node, other) => {
        const handle = handles.sign({ ...CLAIMS, node });
        assert.equal(handles.verify(handle, "reserve", LOCAL).node, node);
        for (let at = 0; at <= handle.length; at++) {
          const neighbour = String.fromCharCode(handle.charCodeAt(at) + 1);
          const changes = [other, neighbour, `${other}${handle[at] ?? ""}`].map((text) =>
            handle.slice(0, at) + text + handle.slice(at + 1)
          );
          for (const changed of changes.filter((text) => text !== handle)) {
            assert.throws(() => handles.verify(changed, "reserve", LOCAL), { code: "HANDLE_SIGNATURE_INVALID" });
          }
        }
      },
    ),
    { seed: 1, numRuns: 25 },
  );
});

Deno.test("the previous secret is accepted during a rotation, and signs nothing new", () => {
  const rotated = new Handles(() => ["newer", "secret"]);
  assert.deepEqual(rotated.verify(handles.sign(CLAIMS), "reserve", LOCAL), CLAIMS);
  assert.throws(() => handles.verify(rotated.sign(CLAIMS), "reserve", LOCAL), {
    code: "HANDLE_SIGNATURE_INVALID",
  });
});

Deno.test("every error code survives a round trip through MCP", async () => {
  let error: BrokerError;
  const [near, far] = InMemoryTransport.createLinkedPair();
  await createServer({ callTool: () => Promise.reject(error) }).connect(far);
  const client = new Client({ name: "test", version: "1" });
  await client.connect(near);
  for (const [code, { retryable }] of Object.entries(CODES)) {
    error = new BrokerError(code as ErrorCode, "what happened", { hint: "what to do", retryAfterSeconds: 3 });
    const expected = {
      code,
      message: "what happened",
      retryable,
      hint: "what to do",
      retry_after_seconds: 3,
      isError: true,
    };
    assert.deepEqual(await new Agent(client).attempt("list_nodes"), expected);
  }
  await client.close();
});
