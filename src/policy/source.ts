import { statOf } from "../base/paths.ts";
import { BrokerError } from "../errors/error.ts";
import type { Db } from "../store/db.ts";
import { otherStoresNote } from "../store/open.ts";
import { approvalsOf } from "./approvals.ts";
import { locatePolicy, policyFileOf } from "./locate.ts";
import { parsePolicy, type Policy } from "./parse.ts";
import { decodePolicy, noPolicy, type PolicyBytes, readPolicyBytes } from "./read.ts";
import { checkRoots } from "./roots.ts";
import { inMainCheckout } from "./worktree.ts";

/** What jobs, limits and rentals are filed under. Known even while the policy is broken. */
export interface ProjectRef {
  project: string;
  policyPath: string;
}

/** A project's work, or with `onlyOwner` one owner's part of it. */
export interface WorkScope extends ProjectRef {
  onlyOwner?: string;
}

/** The policy file as it is now, and the version of it that a human last approved. */
export class PolicySource {
  #path: string | null = null;
  #main: string | null | undefined;
  #approved: Policy | null = null;

  constructor(
    private readonly db: Db,
    private readonly options: { explicit?: string; cwd: string; stateFolder: string },
  ) {}

  /** Looked for again until it is found, because a server may start before its project has a policy. */
  get path(): string | null {
    return this.#path ??= locatePolicy(this.options.explicit, this.options.cwd);
  }

  requirePath(): string {
    if (!this.path) throw noPolicy(`in ${this.options.cwd} or above it`);
    return this.path;
  }

  /** Remembered, so that jobs from a worktree go on after it has been removed. */
  get #mainPath(): string | null {
    if (this.#main === undefined) this.#main = inMainCheckout(this.requirePath());
    return this.#main;
  }

  #read(): PolicyBytes {
    return readPolicyBytes(policyFileOf(this.requirePath(), this.#mainPath));
  }

  async approved(): Promise<Policy | null> {
    const approvals = this.path ? await approvalsOf(this.db, this.path, this.#mainPath) : [];
    const hasChoice = approvals.length > 1 && statOf(policyFileOf(this.requirePath(), this.#mainPath))?.isFile;
    const approval = (hasChoice && approvals.find(({ hash }) => hash === this.#read().hash)) || approvals.at(0);
    if (!approval) return null;
    if (this.#approved?.hash !== approval.hash) {
      const { text, hash, project } = approval;
      this.#approved = { ...parsePolicy({ path: this.requirePath(), mainPath: this.#mainPath, text, hash }), project };
    }
    return this.#approved;
  }

  async ref(): Promise<ProjectRef> {
    const policyPath = this.requirePath();
    return { policyPath, project: (await this.approved())?.project ?? policyPath };
  }

  /** The file on disk, parsed and checked, approved or not. */
  candidate(file: PolicyBytes = this.#read()): Policy {
    const policy = parsePolicy({
      path: this.requirePath(),
      mainPath: this.#mainPath,
      hash: file.hash,
      text: decodePolicy(file),
    });
    checkRoots(policy, this.options.stateFolder);
    return policy;
  }

  /** For looking at hosts: the last approved version, whatever has become of the file. */
  async forReading(): Promise<Policy> {
    return await this.approved() ?? this.forNewWork();
  }

  async forNewWork(): Promise<Policy> {
    const policy = this.ifCurrent(await this.approved());
    checkRoots(policy, this.options.stateFolder);
    return policy;
  }

  /** Throws unless the file is still what was approved. This is enough for work inside a run that has its roots already. */
  ifCurrent(approved: Policy | null): Policy {
    const file = this.#read();
    if (approved?.hash === file.hash) return approved;
    this.candidate(file);
    const message = `${file.path} ${approved ? "has changed since it was approved" : "has not been approved"}.`;
    throw new BrokerError("POLICY_NOT_APPROVED", message, {
      hint: "A human runs `gpubroker approve-policy` in the project; an agent can ask for that with " +
        `preview_policy_reload. Status, logs and stop still work.${approved ? "" : otherStoresNote(this.db)}`,
    });
  }
}

export function refOf({ project, path }: Policy): ProjectRef {
  return { project, policyPath: path };
}
