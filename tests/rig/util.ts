import assert from "node:assert/strict";
import { dirname, join } from "node:path";
import { fileURLToPath } from "node:url";

// deno-lint-ignore no-explicit-any
export type Any = any;

export const REPO = fileURLToPath(new URL("../..", import.meta.url)).replace(/\/$/, "");
export const PYTHON = "/usr/bin/python3";

/** Waits for a condition, and returns its first truthy value. */
export async function until<T>(what: string, check: () => T | Promise<T>, timeoutMs = 60_000): Promise<NonNullable<T>> {
  const giveUp = Date.now() + timeoutMs;
  for (let pause = 10;; pause = Math.min(pause * 1.5, 200)) {
    const value = await check();
    if (value) return value;
    assert.ok(Date.now() < giveUp, `gave up waiting until ${what}`);
    await new Promise((resolve) => setTimeout(resolve, pause));
  }
}

export function put(path: string, content: string | Uint8Array, mode?: number): string {
  Deno.mkdirSync(dirname(path), { recursive: true });
  Deno.writeFileSync(path, typeof content === "string" ? new TextEncoder().encode(content) : content, { mode });
  return path;
}

export function exists(path: string): boolean {
  try {
    return Boolean(Deno.lstatSync(path));
  } catch {
    return false;
  }
}

export function read(path: string): string {
  try {
    return Deno.readTextFileSync(path);
  } catch {
    return "";
  }
}

export function list(folder: string): string[] {
  return exists(folder) ? [...Deno.readDirSync(folder)].map(({ name }) => name).sort() : [];
}

export function filesBelow(folder: string): string[] {
  return list(folder).map((name) => join(folder, name))
    .flatMap((path) => Deno.lstatSync(path).isDirectory ? filesBelow(path) : [path]);
}

export interface Ran {
  code: number;
  stdout: string;
  stderr: string;
}

export async function finished(child: Deno.ChildProcess): Promise<Ran> {
  const { code, stdout, stderr } = await child.output();
  return { code, stdout: new TextDecoder().decode(stdout), stderr: new TextDecoder().decode(stderr) };
}

/** Runs a program that must succeed, and returns its output. */
export async function run([program, ...args]: string[], options: Deno.CommandOptions = {}): Promise<string> {
  const ran = await finished(
    new Deno.Command(program, { args, stdin: "null", stdout: "piped", stderr: "piped", ...options }).spawn(),
  );
  assert.equal(ran.code, 0, `${program} ${args.join(" ")}: ${ran.stderr}${ran.stdout}`);
  return ran.stdout;
}

export function freePort(): number {
  using listener = Deno.listen({ hostname: "127.0.0.1", port: 0 });
  return listener.addr.port;
}

export async function isListening(port: number): Promise<boolean> {
  return await Deno.connect({ hostname: "127.0.0.1", port }).then(
    (connection) => (connection.close(), true),
    () => false,
  );
}

export function isAlive(pid: number): boolean {
  return /\) [^ZX]/.test(read(`/proc/${pid}/stat`));
}

export function kill(pid: number, signal: Deno.Signal = "SIGKILL"): void {
  try {
    Deno.kill(pid, signal);
  } catch { /* It has already ended. */ }
}

export function allPids(): number[] {
  return list("/proc").filter((name) => /^\d+$/.test(name)).map(Number);
}

export function descendantsOf(root: number): number[] {
  const parents = allPids().map((pid) => [pid, Number(read(`/proc/${pid}/stat`).split(") ").at(-1)!.split(" ")[1])]);
  const below = (pid: number): number[] =>
    parents.filter(([, parent]) => parent === pid).flatMap(([child]) => [child, ...below(child)]);
  return below(root);
}

export function peakMemoryMb(pid: number): number {
  return Number(/VmHWM:\s*(\d+)/.exec(read(`/proc/${pid}/status`))![1]) / 1024;
}

export function range(count: number): number[] {
  return Array.from({ length: count }, (_, index) => index);
}
