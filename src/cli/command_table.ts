import type { Command } from "commander";

export interface CommandInfo {
  summary: string;
  example: string;
  /** A command's code, and all that it imports, is loaded only when it is run. */
  load(): Promise<{ define(command: Command): void }>;
}

// deno-fmt-ignore
export const COMMANDS: Record<string, Record<string, CommandInfo>> = {
  "Setting up:": {
    demo: { summary: "Run a small training job in a scratch project", example: "demo --ui", load: () => import("./commands/setup/demo.ts") },
    bootstrap: { summary: "Set up and verify an SSH key for hosts", example: "bootstrap --install me@gpu01 me@gpu02", load: () => import("./commands/setup/bootstrap.ts") },
    init: { summary: "Propose a policy or join a server, and set an agent up", example: "init --client claude", load: () => import("./commands/setup/init.ts") },
    "approve-policy": { summary: "Show what the policy allows, and approve it", example: "approve-policy", load: () => import("./commands/setup/approve_policy.ts") },
    connect: { summary: "Log in to a host that asks for a second factor", example: "connect gpu01", load: () => import("./commands/setup/connect.ts") },
    doctor: { summary: "Check the policy, the clients, the store and every host", example: "doctor", load: () => import("./commands/setup/doctor.ts") },
    completions: { summary: "Print completions for bash, zsh or fish", example: "completions bash >> ~/.bash_completion", load: () => import("./commands/setup/completions.ts") },
  },
  "Looking:": {
    report: { summary: "What happened, what is best, what broke, what it cost", example: "report --since 12h --html night.html", load: () => import("./commands/jobs/report.ts") },
    ui: { summary: "Serve the dashboard, and print its address", example: "ui --listen 127.0.0.1:8642", load: () => import("./commands/jobs/ui.ts") },
    gpus: { summary: "List the GPUs and who holds them", example: "gpus --hosts gpu01", load: () => import("./commands/nodes/gpus.ts") },
    ps: { summary: "List the processes on the GPUs", example: "ps --all", load: () => import("./commands/nodes/ps.ts") },
    nodes: { summary: "List the nodes, with their load, price and workloads", example: "nodes", load: () => import("./commands/nodes/nodes.ts") },
    top: { summary: "A live view of GPUs, jobs and rentals, with logs, curves and stop", example: "top", load: () => import("./commands/nodes/top.ts") },
    diagnose: { summary: "Name the cause of a failure in a log", example: "diagnose train.log", load: () => import("./commands/nodes/diagnose.ts") },
  },
  "Jobs:": {
    run: { summary: "Run a script on a free GPU", example: "run --queue jobs/train.py -- --lr 0.01", load: () => import("./commands/jobs/run.ts") },
    sweep: { summary: "Queue many runs of a script", example: "sweep jobs/train.py --grid --lr=0.1,0.01 --metric loss", load: () => import("./commands/jobs/sweep.ts") },
    jobs: { summary: "List jobs", example: "jobs --sort-by loss", load: () => import("./commands/jobs/jobs.ts") },
    status: { summary: "Show a job or a sweep", example: "status k7mq", load: () => import("./commands/jobs/status.ts") },
    logs: { summary: "Print or follow the log of a job or a model", example: "logs -f k7mq", load: () => import("./commands/jobs/logs.ts") },
    metrics: { summary: "Plot the curves of jobs or of a sweep's best runs", example: "metrics k7mq x3fa --names val_loss", load: () => import("./commands/jobs/metrics.ts") },
    diff: { summary: "Compare two jobs: code, arguments, environment, GPU, metrics", example: "diff k7mq x3fa", load: () => import("./commands/jobs/diff.ts") },
    wait: { summary: "Wait for jobs, sweeps or rentals", example: "wait k7mq x3fa", load: () => import("./commands/jobs/wait.ts") },
    stop: { summary: "Stop jobs or sweeps", example: "stop k7mq", load: () => import("./commands/jobs/stop.ts") },
    retry: { summary: "Run a job, or a sweep's failed runs, with the current code", example: "retry k7mq --host gpu02", load: () => import("./commands/jobs/retry.ts") },
    fetch: { summary: "Bring outputs home from a host", example: "fetch k7mq", load: () => import("./commands/jobs/fetch.ts") },
    code: { summary: "Write out the code that a job ran", example: "code k7mq best-run", load: () => import("./commands/jobs/code.ts") },
    clean: { summary: "Show and free the space on hosts of all that is home or unused", example: "clean gpu01 --yes", load: () => import("./commands/nodes/clean.ts") },
    kill: { summary: "Signal one of your own processes on a host", example: "kill gpu01 41733", load: () => import("./commands/jobs/kill.ts") },
  },
  "Inference:": {
    infer: { summary: "Ask a model, or run a workload's script", example: 'infer chat "Name three colours"', load: () => import("./commands/inference/infer.ts") },
    reservations: { summary: "List the models and reservations that hold GPUs", example: "reservations", load: () => import("./commands/inference/reservations.ts") },
    release: { summary: "End a reservation or a model, and free its GPUs", example: "release chat", load: () => import("./commands/inference/release.ts") },
  },
  "Rentals:": {
    search: { summary: "Search the providers' offers", example: "search --gpu rtx4090 --max-price 0.5", load: () => import("./commands/rentals/search.ts") },
    rent: { summary: "Rent an offer, within the budget", example: "rent 18273645 --hours 2", load: () => import("./commands/rentals/rent.ts") },
    instances: { summary: "List rentals, and the account's other instances", example: "instances", load: () => import("./commands/rentals/instances.ts") },
    adopt: { summary: "Use an instance that was rented elsewhere as a node", example: "adopt 7001", load: () => import("./commands/rentals/adopt.ts") },
    destroy: { summary: "End a rental and its charges", example: "destroy vast:7001", load: () => import("./commands/rentals/destroy.ts") },
  },
  "Agents:": {
    serve: { summary: "Serve MCP over stdio or HTTP, and models to OpenAI clients", example: "serve --stdio", load: () => import("./commands/agents/serve.ts") },
    audit: { summary: "Show every change and every refusal", example: "audit --limit 20", load: () => import("./commands/agents/audit.ts") },
    hook: { summary: "The lifecycle hook that init registers", example: "hook < event.json", load: () => import("./commands/agents/hook.ts") },
  },
  "Running it for a lab:": {
    token: { summary: "Create, list and revoke users' tokens", example: "token create alice-laptop --user alice --expires 90d", load: () => import("./commands/lab/token.ts") },
    usage: { summary: "GPU hours and money, by user, project or node", example: "usage --since 7d --by user --csv", load: () => import("./commands/lab/usage.ts") },
    drain: { summary: "Start no more work on a host, for any project", example: 'drain gpu01 --reason "new disk"', load: () => import("./commands/lab/drain.ts") },
    undrain: { summary: "Let a drained host take work again", example: "undrain gpu01", load: () => import("./commands/lab/undrain.ts") },
  },
};

export const COMMAND_NAMES = Object.values(COMMANDS).flatMap(Object.keys);
