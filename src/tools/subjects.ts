import { isFullId } from "../base/ids.ts";
import { statOf } from "../base/paths.ts";
import { quote } from "../base/text.ts";
import { nodeIdOf } from "../cloud/rental.ts";
import { lookUpRental } from "../cloud/store.ts";
import { BrokerError } from "../errors/error.ts";
import { checkMayUse, type Use } from "../identity/ownership.ts";
import { reservationsNamed } from "../inference/listing.ts";
import { jobsCalled } from "../jobs/store.ts";
import { isUnder, pathOf, toPlace } from "../policy/place.ts";
import type { ProjectRef, WorkScope } from "../policy/source.ts";
import { fullIdOf, isSweepId, sweepsCalled } from "../sweeps/store.ts";
import type { AnyTool, CallContext, SubjectKind } from "./tool.ts";

/** Finds what a call names, so that `call` can ask whose it is. A text that names nothing is left for the tool to refuse. */

interface Subject {
  id: string;
  owner: string;
  /** The text only leads into it, and stays as it is. */
  isPart?: boolean;
}

const JOB_ID = /job-\d{8}T\d{6}Z-[a-z2-9]{10}/g;

/** What "my work" is for the caller. Only a named user's is less than the project's. */
export async function ownScope({ broker, caller }: CallContext): Promise<WorkScope> {
  return { ...await broker.policy.ref(), onlyOwner: caller.isNamedUser ? caller.user : undefined };
}

/** Among users, a name means the caller's own job or sweep before another's. */
async function findWork(context: CallContext, ref: ProjectRef, text: string): Promise<Subject[]> {
  const { db } = context.broker;
  const own = context.caller.isNamedUser ? await fullIdOf(db, { ...ref, onlyOwner: context.caller.user }, text) : text;
  const id = await fullIdOf(db, ref, own);
  if (isSweepId(id)) return await sweepsCalled(db, ref, id);
  return isFullId(id, "job") ? (await jobsCalled(db, ref, id)).map(({ owner }) => ({ id, owner })) : [];
}

/** An input is a job, or a path that may lie in a job's output folder. */
async function findInput(context: CallContext, ref: ProjectRef, text: string): Promise<Subject[]> {
  const { root, settings } = await context.broker.policy.forReading();
  if (context.caller.isNamedUser && isUnder(settings.write_roots[0], [toPlace(text, root)])) {
    throw new BrokerError("POLICY_DENIED", `The input ${quote(text)} holds every user's results.`, {
      hint: "Name the jobs whose files you need.",
    });
  }
  if (isFullId(text, "job") || !statOf(pathOf(toPlace(text, root), root))) return await findWork(context, ref, text);
  const jobs = await Promise.all((text.match(JOB_ID) ?? []).map((id) => findWork(context, ref, id)));
  return jobs.flat().map((job) => ({ ...job, isPart: true }));
}

async function findRental({ broker }: CallContext, ref: ProjectRef, text: string): Promise<Subject[]> {
  const rental = await lookUpRental(broker.db, text);
  const isOurs = rental && (rental.project === ref.project || rental.policyPath === ref.policyPath);
  return isOurs ? [{ id: nodeIdOf(rental), owner: rental.owner, isPart: true }] : [];
}

/** A model serves everyone, so all may read its log. Only the one whose request started it may end it. */
async function findReservations({ broker }: CallContext, text: string, use: Use): Promise<Subject[]> {
  const found = await reservationsNamed(broker, text.split("/")[0]);
  return found.filter(({ workload }) => workload === null || use === "change")
    .map(({ id, owner }) => ({ id, owner, isPart: true }));
}

async function find(context: CallContext, kinds: SubjectKind[], text: string, use: Use): Promise<Subject[]> {
  const ref = await context.broker.policy.ref();
  const finders: Record<SubjectKind, () => Promise<Subject[]>> = {
    work: () => findWork(context, ref, text),
    input: () => findInput(context, ref, text),
    rental: () => findRental(context, ref, text),
    reservation: () => findReservations(context, text, use),
  };
  for (const kind of kinds) {
    const found = await finders[kind]();
    if (found.length) return found;
  }
  return [];
}

/** Refuses what is not the caller's to use. Returns the input with full ids, so that the tool acts on what was checked. */
export async function authorize<Input extends Record<string, unknown>>(
  tool: AnyTool,
  input: Input,
  context: CallContext,
): Promise<Input> {
  if (context.caller.via !== "http" || !tool.subjects) return input;
  const checked: Record<string, unknown> = { ...input };
  for (const [field, subject] of Object.entries(tool.subjects)) {
    const given = input[field] as string | string[] | undefined;
    if (given === undefined || !subject) continue;
    const use = typeof subject.use === "function" ? subject.use(input) : subject.use;
    const texts: string[] = [];
    for (const text of [given].flat()) {
      const found = await find(context, subject.kinds ?? ["work"], text, use);
      for (const each of found) checkMayUse(context.caller, each, use);
      texts.push(found.length === 1 && !found[0].isPart ? found[0].id : text);
    }
    checked[field] = Array.isArray(given) ? texts : texts[0];
  }
  return checked as Input;
}
