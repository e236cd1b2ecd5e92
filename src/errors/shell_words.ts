import type { ErrorBody } from "./error.ts";

/**
 * Errors and warnings are written for agents, and name tools and parameters. The shell says the same with commands and
 * flags. Only whole phrases of ours are replaced, because a user's file, module or metric may be called `gpu_count` too.
 * A test finds every phrase in the source that needs a row here.
 */
// deno-fmt-ignore
const PHRASES = new Map([
  // Finding things.
  ["list_gpu_jobs, or `gpubroker jobs`, shows", "`gpubroker jobs` shows"],
  ["list_gpu_jobs shows each job's sweep_id", "`gpubroker jobs --json` shows each job's sweep"],
  ["list_nodes, or `gpubroker instances`, shows", "`gpubroker instances` shows"],
  ["check_gpus shows who holds", "`gpubroker gpus` shows who holds"],
  ["check_gpus lists the indices", "`gpubroker gpus` lists the indices"],
  ["GPUs that check_gpus lists", "GPUs that `gpubroker gpus` lists"],
  ["check_gpu_processes lists them", "`gpubroker ps` lists them"],
  ["Wait for it with wait_for_jobs, or `gpubroker wait`", "Wait for it with `gpubroker wait`"],
  ["Wait for it with wait_for_jobs", "Wait for it with `gpubroker wait`"],
  ["Set goal to min or max", "Add --goal min or --goal max"],
  ["For the highest, set goal to max", "For the highest, add --goal max"],
  // Launching.
  [" in the project; an agent can ask for that with preview_policy_reload", " in the project"],
  ["Give one of script_path, module and command", "Give one of a script, a command and --module"],
  ['For example: script_path "jobs/train.py"', "For example: gpubroker run jobs/train.py"],
  ["Arguments go in args", "Arguments go after the script and --"],
  ["Give either runs, or a grid or a space", "Give either --runs, or --grid or --space"],
  ["share_vram_gb is a part of", "--share-vram-gb is a part of"],
  ["Leave share_vram_gb out", "Leave --share-vram-gb out"],
  ["Lower share_vram_gb, or use", "Lower --share-vram-gb, or use"],
  ["counts toward max_restarts", "counts toward --max-restarts"],
  ["a shorter time_limit_sec", "a shorter --time-limit-sec"],
  ["a time_limit_sec", "a --time-limit-sec"],
  ["is no offer_id.", "is no offer's id."],
  ["Leave out rent, or host and gpu_index", "Leave out --rent, or --host and --gpu-index"],
  ["at any moment, and max_restarts is 0", "at any moment, and --max-restarts is 0"],
  ["Give it time_limit_sec", "Give it --time-limit-sec"],
  ['For example: grid {"--lr": [0.1, 0.01]}', "For example: --grid --lr=0.1,0.01"],
  ["A job with gpu_count 0", "A job with --gpu-count 0"],
  ["Leave gpu_index and min_vram_gb out", "Leave --gpu-index and --min-vram-gb out"],
  ["Leave gpu_index out", "Leave --gpu-index out"],
  ["gpu_index needs a host", "--gpu-index needs --host"],
  ["gpu_index names one GPU", "--gpu-index names one GPU"],
  ["when gpu_count is above 1", "when --gpu-count is above 1"],
  ["output_file must end in .log", "--output-file must end in .log"],
  ["Remove it from env. GPUs are chosen with gpu_index or gpu_count", "Remove it from --env. GPUs are chosen with --gpu-index or --gpu-count"],
  ['was not launched with job_role "smoke"', "was not launched with --job-role smoke"],
  ['with job_role "smoke" and pass its id as smoke_job_id, or give a smoke_skip_reason', "with --job-role smoke and pass its id as --smoke-job-id, or give --smoke-skip-reason"],
  ["in line with queue: true (--queue)", "in line with --queue"],
  ["or pass queue: true", "or pass --queue"],
  ["Raise gpu_count, or lower", "Raise --gpu-count, or lower"],
  ["Lower gpu_count, or use", "Lower --gpu-count, or use"],
  ["Lower min_vram_gb, or use", "Lower --min-vram-gb, or use"],
  ["Check gpu_count, node_count and the time limit", "Check --gpu-count, --node-count and the time limit"],
  ["Leave node_count out and raise gpu_count", "Leave --node-count out and raise --gpu-count"],
  ["can wait with queue: true (--queue)", "can wait with --queue"],
  ["is at its max_parallel =", "is at its --max-parallel of"],
  ["Use a new request_key for a new request", "Use a new --request-key for a new request"],
  ["The request_key ", "The --request-key "],
  ["with the same request_key. Running jobs", "with the same --request-key if you gave one. Running jobs"],
  // Jobs that run or have ended.
  ["Read log_tail, or more with read_job_log", "Read the log with `gpubroker logs`"],
  ["or raise time_limit_sec", "or raise --time-limit-sec"],
  ["can raise share_vram_gb", "can raise --share-vram-gb"],
  ["With max_restarts it goes on", "With --max-restarts it goes on"],
  ["resume_args name ", "--resume-args name "],
  ["Retry with empty resume_args", "Retry with `--resume-args=`"],
  ["stall_sec ends such jobs", "--stall-sec ends such jobs"],
  ["with a longer stall_sec", "with a longer --stall-sec"],
  ["larger GPU with min_vram_gb", "larger GPU with --min-vram-gb"],
  ["of the log matches metric_patterns", "of the log matches --metric-patterns"],
  ["metric_patterns can name", "--metric-patterns can name"],
  ["use manage_gpu_job with action stop", "use `gpubroker stop`"],
  ["launch again with that id in inputs (", "launch again with that id as an input ("],
  ["run the job as a `module`", "run the job with --module"],
  ["the job that made it in inputs", "the job that made it with --inputs"],
  ["the files of a job in inputs", "the files of a job in --inputs"],
  // Rentals.
  ["search_offers and rent_node can add one", "`gpubroker search` and `gpubroker rent` can add one"],
  ["Call again. For rent_node, pass the same request_key, or look at list_nodes first", "Try again. For `gpubroker rent`, pass the same --request-key, or look at `gpubroker instances` first"],
  ["must be an offer_id from a search", "must be one that `gpubroker search` shows"],
  ["Check the image and disk_gb", "Check --image and --disk-gb"],
]);

/** Text in double quotes is the user's, and is matched only to be passed over. */
const PHRASE_OR_QUOTED = new RegExp(
  [...[...PHRASES.keys()].map(RegExp.escape), String.raw`"(?:[^"\\\n]|\\.){0,1200}"`].join("|"),
  "g",
);

export function inShellWords(text: string): string {
  return text.replace(PHRASE_OR_QUOTED, (found) => PHRASES.get(found) ?? found);
}

/** Parameters that a command takes as its arguments. */
const ARGUMENTS = new Map([
  ["script_path", "the script"],
  ["command", "the command"],
  ["args", "the arguments"],
  ["job_id", "the id"],
  ["job_ids", "the ids"],
  ["node_id", "the id"],
  ["reservation_id", "the id"],
  ["offer_id", "the offer"],
  ["pid", "the pid"],
]);

/** What the shell has in place of a tool's parameter. */
export function shellNameOf(parameter: string): string {
  return ARGUMENTS.get(parameter) ?? `--${parameter.replaceAll("_", "-")}`;
}

/** The hint of a call whose input was not valid lists the tool's parameters, and each sentence of its message starts with one. */
const PARAMETER_LIST = /^\w+ takes: ([\w, ]+)\.$/;
const SENTENCE_START = /(?<=^|\. )\w+(?=[.:]| is required)/g;

type Said = Pick<ErrorBody, "message" | "hint" | "evidence">;

export function errorInShellWords<Body extends Said>(error: Body): Body {
  const parameters = PARAMETER_LIST.exec(error.hint)?.[1].split(", ");
  if (parameters) {
    const message = error.message.replace(
      SENTENCE_START,
      (name) => parameters.includes(name) ? shellNameOf(name) : name,
    );
    return { ...error, message: inShellWords(message), hint: "Add --help to see the usage." };
  }
  // A message that has evidence quotes what a job or a host printed.
  const message = error.evidence?.length ? error.message : inShellWords(error.message);
  return { ...error, message, hint: inShellWords(error.hint) };
}

/** An error, or an entry of a report's `attention`. */
function isError(value: unknown): value is Said {
  const { code, kind, message, hint } = Object(value);
  return [code ?? kind, message, hint].every((field) => typeof field === "string");
}

/** A replacer for `JSON.stringify`, so that --json speaks as the text does. */
export function fieldInShellWords(key: string, value: unknown): unknown {
  if (key === "waiting_for" && typeof value === "string") return inShellWords(value);
  if (key === "warnings" && Array.isArray(value)) return value.map(inShellWords);
  return isError(value) ? errorInShellWords(value) : value;
}
