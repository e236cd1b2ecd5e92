import { PROVIDER_KEY_VARIABLES } from "./providers.ts";
import { fromUtf8, utf8 } from "./text.ts";

export interface Finished {
  code: number;
  stdout: string;
  stderr: string;
}

/** The broker's own credentials never reach a program that it starts, the keeper aside. */
export function environmentForChildren(): Record<string, string> {
  const secrets = [
    "GPU_BROKER_SECRET",
    "GPU_BROKER_STORE",
    "GPU_BROKER_TOKEN",
    "PGPASSWORD",
    ...PROVIDER_KEY_VARIABLES,
  ];
  const isSecret = (name: string): boolean => secrets.some((secret) => name.startsWith(secret));
  return Object.fromEntries(Object.entries(Deno.env.toObject()).filter(([name]) => !isSecret(name)));
}

export interface ProgramOptions {
  input?: string;
  cwd?: string;
  /** Default: this process's, without its credentials. */
  env?: Record<string, string>;
  /** Default: a minute. */
  timeoutMs?: number;
}

/** Runs a local program to its end. Null if it is not installed. */
export async function runProgram(
  program: string,
  args: string[],
  { input, cwd, env, timeoutMs = 60_000 }: ProgramOptions = {},
): Promise<Finished | null> {
  let child: Deno.ChildProcess;
  try {
    child = new Deno.Command(program, {
      args,
      cwd,
      clearEnv: true,
      env: env ?? environmentForChildren(),
      stdin: input === undefined ? "null" : "piped",
      stdout: "piped",
      stderr: "piped",
    }).spawn();
  } catch (error) {
    if (error instanceof Deno.errors.NotFound) return null;
    throw error;
  }
  const timer = setTimeout(() => killChild(child), timeoutMs);
  if (input !== undefined) ReadableStream.from([utf8(input)]).pipeTo(child.stdin).catch(() => {});
  const { code, stdout, stderr } = await child.output().finally(() => clearTimeout(timer));
  return { code, stdout: fromUtf8(stdout), stderr: fromUtf8(stderr) };
}

export function killChild(child: Deno.ChildProcess): void {
  try {
    child.kill("SIGKILL");
  } catch { /* It has already ended. */ }
}
