import assert from "node:assert/strict";
import { parseSince } from "../../src/base/since.ts";
import { jsonSize } from "../../src/base/text.ts";
import { spentSince } from "../../src/cloud/budget.ts";
import { goalByName, likelyMetric } from "../../src/jobs/metrics/names.ts";
import { programOf } from "../../src/jobs/request.ts";
import { parametersOf, shownValue, writtenText } from "../../src/overview/parameters.ts";
import { withinAgentLimit } from "../../src/overview/report.ts";
import { goalWarning } from "../../src/sweeps/ranking.ts";
import { lanesOf } from "../../src/ui/charts/lanes.ts";
import { columnsOf } from "../../src/ui/charts/series.ts";
import { type Any, range } from "../rig/util.ts";

const HOUR = 3_600_000;

Deno.test("a period is a length or a past time", () => {
  const now = new Date(2026, 1, 1, 8).getTime();
  const hoursAgo = {
    "12h": 12,
    " 90 M ": 1.5,
    "1.5d": 36,
    "1w": 168,
    "1h30m": 1.5,
    "3600": 1,
    "2026-02-01": 8,
    "2026-01-31 18:00": 14,
  };
  for (const [text, hours] of Object.entries(hoursAgo)) assert.equal(parseSince(text, now), now - hours * HOUR, text);
  assert.equal(parseSince("2026-01-30T18:00:00Z", now), Date.UTC(2026, 0, 30, 18));
  for (
    const text of ["", "h", "-1h", "12 hours ago", "1e3h", "1h30", "1.2.3", "2026-02-02", "2026-13-01", "2025-02-31"]
  ) {
    assert.equal(parseSince(text, now), null, text);
  }
});

Deno.test("arguments are read as named values, in each common style", () => {
  const args = [
    "config.py",
    "--lr",
    "-1e-3",
    "--betas",
    "0.9",
    "0.99",
    "--amp",
    "--opt=a=b",
    "+model.depth=4",
    "last",
    "-v",
    "--amp",
  ];
  assert.deepEqual(Object.fromEntries(parametersOf(args)), {
    "#1": "config.py",
    "--lr": "-1e-3",
    "--betas": "0.9 0.99",
    "--amp": "",
    "--opt": "a=b",
    "+model.depth": "4",
    "#2": "last",
    "-v": "",
  });
  assert.deepEqual([...parametersOf(["--lr", "0.5", "--lr", "0.1", "a=1", "a=2"]).values()], ["0.5 --lr 0.1", "1 a=2"]);
});

Deno.test("held-out data ranks before training data, and a rate or a time ranks nothing", () => {
  assert.equal(likelyMetric(["loss", "lr", "val_acc", "val_loss"]), "val_loss");
  assert.equal(likelyMetric(["train/loss", "eval/accuracy"]), "eval/accuracy");
  assert.equal(likelyMetric(["step", "lr", "eval_runtime", "interval"]), undefined);
  assert.equal(likelyMetric(["loss_scale", "aux_loss", "loss"]), "loss");
  assert.equal(likelyMetric(["policy_loss", "episode_reward"]), "episode_reward");
  for (const name of ["mAP", "metrics/mAP50(B)", "val_r2", "rougeL", "valAcc", "mIoU", "win_rate"]) {
    assert.equal(goalByName(name), "max", name);
  }
  for (const name of ["top1_error", "fid_score", "valloss", "eval/wer", "brier_score"]) {
    assert.equal(goalByName(name), "min", name);
  }
  assert.deepEqual(["score", "val/score", "f1_score", "anomaly_score"].map(goalByName), [
    "max",
    "max",
    "max",
    undefined,
  ]);
});

Deno.test("a sweep without a goal warns that it ranks a score by its lowest value", () => {
  for (const metric of ["acc", "cv_score", "eval/mean_score", "clipScore"]) {
    assert.match(goalWarning({ metric }) ?? "", /set goal to max/, metric);
  }
  for (const metric of ["loss", "fid_score"]) assert.equal(goalWarning({ metric }), null, metric);
  assert.equal(goalWarning({ metric: "cv_score", goal: "min" }), null);
});

Deno.test("a launcher counts with what it starts, and any other program by itself", () => {
  const command = (name: string, ...args: string[]) =>
    programOf({ entry: { module: { name }, isCommand: true }, args } as Any);
  const module = (name: string, ...args: string[]) => programOf({ entry: { module: { name } }, args } as Any);
  assert.equal(command("accelerate", "launch", "train.py", "config.py"), "accelerate train.py");
  assert.equal(command("python3", "-u", "-m", "cProfile", "a.py", "config.py"), "python3 cProfile a.py");
  assert.equal(command("python3", "-u", "-m", "lab.train", "config.py"), "python3 lab.train");
  assert.equal(module("torch.distributed.run", "--nproc-per-node=2", "eval.py"), "torch.distributed.run eval.py");
  assert.equal(module("tools.train", "configs/a.py"), "tools.train");
});

Deno.test("a secret's value is hidden, and a setting's is not", () => {
  for (
    const name of ["$DB_PASS", "$AWS_ACCESS_KEY_ID", "$GCP_CREDENTIALS", "$HF_TOKEN_WRITE", "$APIKEY2", "--hub_token"]
  ) {
    assert.doesNotMatch(shownValue(name, "hush"), /hush/, name);
  }
  for (const name of ["$MAX_TOKENS", "$TOKENIZERS_PARALLELISM", "--sort-key"]) assert.equal(shownValue(name, "8"), "8");
  assert.doesNotMatch(writtenText(["--api-key", "hush"]), /hush/);
  assert.equal(writtenText(["--lr", "1"]), '["--lr","1"]');
});

Deno.test("a report fits 4 KB whatever it holds, keeps some of each list, and counts the rest", () => {
  const long = "語\u0001".repeat(1000);
  const said = { message: long, hint: long };
  const full: Any = {
    project: long,
    counts: { failed: 1e6 },
    warnings: range(30).map(() => long),
    best: range(13).map(() => ({ job_id: "job", metric: "loss", changed: range(7).map(() => "x".repeat(80)) })),
    failures: range(40).map(() => ({ code: "JOB_FAILED", count: 1, job_ids: ["job"], ...said })),
    attention: range(1000).map(() => ({ kind: "rental", ...said })),
  };
  const plain = JSON.parse(JSON.stringify(full).replaceAll("語\\u0001", "ab"));
  for (const given of [full, plain]) {
    const report: Any = withinAgentLimit(given);
    assert.ok(jsonSize(report) <= 4000);
    for (const list of ["best", "failures", "attention", "warnings"]) {
      assert.equal(report[list].length + report.left_out[list], given[list].length);
    }
  }
  const { best, failures, attention } = withinAgentLimit(plain);
  assert.ok(best.length && failures.length && attention.length);
});

Deno.test("a rental's cost is split at the period's start", () => {
  const terms = { instanceId: "1", createdAt: 0, price: 2, storagePrice: 0.5, recoveredMs: 0, deadline: 100 * HOUR };
  const [live, ended]: Any[] = [
    { ...terms, state: "ready" },
    { ...terms, state: "destroyed", stoppedAt: 4 * HOUR, reportedAt: 6 * HOUR, costUsd: 9 },
  ];
  const spent = (rental: Any) => [0, 3, 5, 7].map((hours) => spentSince(rental, hours * HOUR, 10 * HOUR));
  assert.deepEqual([spent(live), spent(ended)], [[20, 14, 10, 6], [9, 3, 0.5, 0]]);
});

Deno.test("the timeline stacks jobs that overlap, and finds the gaps", () => {
  const stay = (gpu_indices: string, started_at: number, ended_at: number | null): Any => ({
    node: "a",
    gpu_indices,
    started_at,
    ended_at,
  });
  const stays = [stay("0,1", -5, 20), stay("0", 10, 30), stay("0", 80, null)];
  const lanes = lanesOf(stays, [{ host: "a", gpu_index: 2 }], { from: 0, to: 100 });
  assert.deepEqual(lanes.map(({ index, rows, gaps, busy }) => [index, rows.length, gaps, Math.round(100 * busy)]), [
    [0, 2, [{ from: 30, to: 80 }], 50],
    [1, 1, [{ from: 20, to: 100 }], 20],
    [2, 0, [{ from: 0, to: 100 }], 0],
  ]);
});

Deno.test("a curve is ordered, smoothed without a pull toward zero, and cleared for a log scale", () => {
  const points: Any = [[3, 8], [1, 9], [1, 2], [2, null], [4, -100]];
  assert.deepEqual(columnsOf(points, { isLog: false, smoothing: 0 }), [[1, 2, 3, 4], [2, null, 8, -100]]);
  assert.deepEqual(columnsOf(points, { isLog: true, smoothing: 0.5 })[1], [2, null, 6, null]);
});
