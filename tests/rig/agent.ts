import assert from "node:assert/strict";
import { Client, type ClientOptions } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { type Any, until } from "./util.ts";

/** The official MCP client, with the checks that hold for every result. */
export class Agent {
  constructor(readonly client: Client, readonly pid = 0) {}

  static async overStdio(
    command: string[],
    env: Record<string, string>,
    cwd: string,
    options: ClientOptions = {},
  ): Promise<Agent> {
    // In a process group of its own, so that a test can kill the whole group.
    const transport = new StdioClientTransport({ command: "setsid", args: command, env, cwd, stderr: "inherit" });
    const client = new Client({ name: "test", version: "1" }, options);
    await client.connect(transport);
    return new Agent(client, transport.pid!);
  }

  async attempt(name: string, input: object = {}): Promise<Any> {
    const result: Any = await this.client.callTool({ name, arguments: { ...input } }, { timeout: 300_000 });
    if (name !== "list_nodes" || result.isError) {
      assert.deepEqual(JSON.parse(result.content[0].text), result.structuredContent);
    }
    assert.ok(new TextEncoder().encode(result.content[0].text).length <= 32 * 1024);
    if (result.isError) {
      assert.ok(result.structuredContent.hint && typeof result.structuredContent.retryable === "boolean");
    }
    return { ...result.structuredContent, ...(result.isError ? { isError: true } : {}) };
  }

  async call(name: string, input: object = {}): Promise<Any> {
    const result = await this.attempt(name, input);
    assert.ok(!result.isError, `${name}: ${JSON.stringify(result)}`);
    return result;
  }

  async refused(code: string, name: string, input: object = {}): Promise<Any> {
    const result = await this.attempt(name, input);
    assert.ok(result.isError && result.code === code, `expected ${code} from ${name}: ${JSON.stringify(result)}`);
    return result;
  }

  launch(script_path: string, more: object = {}): Promise<Any> {
    return this.call("run_python_on_gpu", { script_path, ...more });
  }

  status({ job_id }: Any): Promise<Any> {
    return this.call("manage_gpu_job", { job_id });
  }

  stop({ job_id }: Any, more: object = {}): Promise<Any> {
    return this.call("manage_gpu_job", { action: "stop", job_id, ...more });
  }

  async wait({ job_id }: Any): Promise<Any> {
    let last: Any;
    const isDone = async () => (last = await this.call("wait_for_jobs", { job_ids: [job_id], wait_sec: 5 })).done;
    await until(`${job_id} is done`, isDone, Number(Deno.env.get("GPU_BROKER_TEST_WAIT_MS") ?? 120_000)).catch(() =>
      assert.fail(`not done: ${JSON.stringify(last)}`)
    );
    return last.jobs[0];
  }

  async run(script: string, more: object = {}): Promise<Any> {
    return await this.wait(await this.launch(script, more));
  }

  /** Runs a script that must succeed. */
  async succeed(script: string, more: object = {}): Promise<Any> {
    const job = await this.run(script, more);
    assert.equal(job.job_lifecycle, "succeeded", JSON.stringify(job));
    return job;
  }

  async log({ job_id }: Any, more: object = {}): Promise<string> {
    return (await this.call("read_job_log", { job_id, ...more })).text;
  }

  logShows(job: Any, pattern: RegExp): Promise<RegExpExecArray> {
    return until(`the log shows ${pattern}`, async () => pattern.exec(await this.log(job)));
  }

  statusShows(job: Any, test: (status: Any) => unknown): Promise<Any> {
    return until(`the status shows ${test}`, async () => {
      const status = await this.status(job);
      return test(status) && status;
    });
  }

  async availability(): Promise<string[]> {
    return (await this.call("check_gpus", { samples: 1 })).gpus.map((gpu: Any) => gpu.availability);
  }
}

export async function infer(agent: Agent, handle: string, payload: unknown, more: object = {}): Promise<Any> {
  const { task_id } = await agent.call("dispatch_inference", { handle, payload, ...more });
  return await resultOf(agent, task_id);
}

export function resultOf(agent: Agent, task_id: string): Promise<Any> {
  return until("the task is over", async () => {
    const result = await agent.call("get_result", { task_id, wait_sec: 5 });
    return result.status !== "pending" && { ...result, task_id };
  });
}
