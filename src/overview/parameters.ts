import { keyOf } from "../base/hash.ts";

/** Reads a job's arguments as named values, so that two jobs can be told apart by what was set. */

export type Parameters = Map<string, string>;

/** A value that two jobs do not have alike. Null where a job has none. */
export interface Difference {
  name: string;
  from: string | null;
  to: string | null;
}

/** A negative number is a value, and no flag. */
const FLAG = /^--?[^\d.-]/;
const ASSIGNMENT = /^([-+~]*[A-Za-z_][\w./@-]*)=(.*)$/s;

const SECRET_NAME = /(api|access|auth|hf|hub|wandb)[-_.]?(key|token)$|(secret|password)$|^-+token$/i;
/** Less is asked of a variable's name, such as `$DB_PASS`, than of an argument's, such as `--sort-key`. */
const SECRET_VARIABLE = /^\$\w*(key|token|secrets?|pass|passwd|password|passphrase|credentials?)(_|\d*$)/i;

function isSecret(name: string): boolean {
  return SECRET_NAME.test(name) || SECRET_VARIABLE.test(name);
}

function hidden(value: string): string {
  return `(hidden, ${keyOf([value], 4)})`;
}

/** A value whose name suggests a secret stands as a short hash, which still shows whether two are the same. */
export function shownValue(name: string, value: string): string {
  return isSecret(name) ? hidden(value) : value;
}

/**
 * Knows `--lr 0.1`, `--lr=0.1`, `lr=0.1` and `--flag`, whose value is empty. Other words are named by their place, from
 * "#1". A name that is repeated, or followed by several words, has them all, and a repeated one stands between
 * them as it was written.
 */
export function parametersOf(args: string[]): Parameters {
  const values = new Map<string, string[]>();
  const listOf = (name: string): string[] => values.get(name) ?? values.set(name, []).get(name)!;
  /** The values of the flag that the next words belong to. */
  let open: string[] | null = null;
  let places = 0;
  for (const arg of args) {
    const [, name, value] = ASSIGNMENT.exec(arg) ?? [];
    if (name) {
      const isRepeated = values.has(name);
      listOf(name).push(isRepeated ? arg : value);
      open = null;
    } else if (FLAG.test(arg)) {
      open = listOf(arg);
      if (open.length) open.push(arg);
    } else (open ?? listOf(`#${++places}`)).push(arg);
  }
  return new Map([...values].map(([name, words]) => [name, shownValue(name, words.join(" "))]));
}

/** The arguments word for word, unless one of them is a secret. */
export function writtenText(args: string[]): string {
  const text = JSON.stringify(args);
  return [...parametersOf(args).keys()].some(isSecret) ? hidden(text) : text;
}

export function differences(from: Parameters, to: Parameters): Difference[] {
  return [...new Set([...from.keys(), ...to.keys()])]
    .map((name) => ({ name, from: from.get(name) ?? null, to: to.get(name) ?? null }))
    .filter(({ from, to }) => from !== to);
}

/** The names that not all of the jobs have alike. */
export function varyingNames(all: Parameters[]): string[] {
  const names = new Set(all.flatMap((parameters) => [...parameters.keys()]));
  return [...names].filter((name) => all.some((parameters) => parameters.get(name) !== all[0].get(name)));
}

/** One named value, about as it was written. */
export function settingText(name: string, value: string): string {
  if (name.startsWith("#")) return value;
  return name.startsWith("-") ? `${name} ${value}`.trim() : `${name}=${value}`;
}

/** For each run, its values of what the runs differ in. The key that their sweep averages over is left out. */
export function ownSettings(runs: string[][], averageOver: string | undefined): string[][] {
  const all = runs.map(parametersOf);
  const names = varyingNames(all).filter((name) => !isKey(name, averageOver));
  return all.map((own) => names.map((name) => own.has(name) ? settingText(name, own.get(name)!) : `no ${name}`));
}

/** Whether the name is that of a sweep's key, which may be written without its dashes. */
export function isKey(name: string, key: string | undefined): boolean {
  return name.replace(/^-+/, "") === key?.replace(/^-+/, "");
}
