import { randomToken } from "../base/ids.ts";
import { BrokerError } from "../errors/error.ts";
import type { Db, Queries } from "./db.ts";

/** Times are epoch milliseconds. */
const FIRST_FORMAT = `
  CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);

  CREATE TABLE approvals (
    seq {serial}, policy_path TEXT NOT NULL, project TEXT NOT NULL, owner TEXT NOT NULL,
    hash TEXT NOT NULL, text TEXT NOT NULL, method TEXT NOT NULL, approved_at BIGINT NOT NULL);
  CREATE INDEX approvals_by_path ON approvals (policy_path, seq);

  CREATE TABLE blobs (hash TEXT PRIMARY KEY, used_at BIGINT NOT NULL, data {bytes} NOT NULL);
  CREATE TABLE snapshots (id TEXT PRIMARY KEY, used_at BIGINT NOT NULL, manifest TEXT NOT NULL);

  CREATE TABLE attempts (
    seq {serial}, id TEXT NOT NULL UNIQUE, job_id TEXT NOT NULL, number INTEGER NOT NULL, latest INTEGER NOT NULL,
    project TEXT NOT NULL, policy_path TEXT NOT NULL, owner TEXT NOT NULL, sweep_id TEXT, snapshot_id TEXT NOT NULL,
    stage TEXT NOT NULL, lifecycle TEXT NOT NULL, node TEXT, gpu_count INTEGER NOT NULL, in_line INTEGER NOT NULL,
    created_at BIGINT NOT NULL, claimed_by TEXT, claimed_until BIGINT NOT NULL,
    request TEXT NOT NULL, phase TEXT NOT NULL, cadence TEXT NOT NULL, metrics TEXT NOT NULL);
  CREATE UNIQUE INDEX attempts_by_job ON attempts (job_id, number);
  CREATE INDEX attempts_by_project ON attempts (project, latest, seq);
  CREATE INDEX attempts_by_lifecycle ON attempts (project, latest, lifecycle, seq);
  CREATE INDEX attempts_by_stage ON attempts (stage, sweep_id, seq);
  CREATE INDEX attempts_by_sweep ON attempts (sweep_id, latest, lifecycle);
  CREATE INDEX attempts_in_line ON attempts (in_line, seq);

  CREATE TABLE metric_values (
    attempt_id TEXT NOT NULL, name TEXT NOT NULL, project TEXT NOT NULL, sweep_id TEXT, value DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (attempt_id, name));
  CREATE INDEX metrics_by_project ON metric_values (project, name, value);
  CREATE INDEX metrics_by_sweep ON metric_values (sweep_id, name, value);

  CREATE TABLE request_keys (
    project TEXT NOT NULL, owner TEXT NOT NULL, tool TEXT NOT NULL, request_key TEXT NOT NULL,
    arguments_hash TEXT NOT NULL, result_id TEXT NOT NULL, created_at BIGINT NOT NULL,
    PRIMARY KEY (project, owner, tool, request_key));

  CREATE TABLE sweeps (
    id TEXT PRIMARY KEY, project TEXT NOT NULL, owner TEXT NOT NULL, created_at BIGINT NOT NULL, record TEXT NOT NULL);

  CREATE TABLE holds (
    id TEXT PRIMARY KEY, project TEXT NOT NULL, owner TEXT NOT NULL, node TEXT NOT NULL, target TEXT NOT NULL,
    gpu_count INTEGER NOT NULL, created_at BIGINT NOT NULL, expires_at BIGINT NOT NULL);

  CREATE TABLE rentals (
    label TEXT PRIMARY KEY, instance_id TEXT, project TEXT NOT NULL, policy_path TEXT NOT NULL, owner TEXT NOT NULL,
    state TEXT NOT NULL, created_at BIGINT NOT NULL, record TEXT NOT NULL);
  CREATE INDEX rentals_by_state ON rentals (state);

  CREATE TABLE tokens (
    hash TEXT PRIMARY KEY, name TEXT NOT NULL, scope TEXT NOT NULL, created_at BIGINT NOT NULL, revoked_at BIGINT);

  CREATE TABLE leaders (policy_path TEXT PRIMARY KEY, holder TEXT NOT NULL, until BIGINT NOT NULL);

  CREATE TABLE watches (
    conversation TEXT NOT NULL, policy_path TEXT NOT NULL, subject TEXT NOT NULL,
    PRIMARY KEY (conversation, policy_path, subject));
  CREATE TABLE notices (
    conversation TEXT NOT NULL, policy_path TEXT NOT NULL, event TEXT NOT NULL, at BIGINT NOT NULL,
    PRIMARY KEY (conversation, policy_path, event));

  CREATE TABLE audit (
    seq {serial}, at BIGINT NOT NULL, project TEXT, owner TEXT NOT NULL, action TEXT NOT NULL, policy_hash TEXT,
    result TEXT NOT NULL, details TEXT NOT NULL);
  CREATE INDEX audit_by_project ON audit (project, seq)
`;

const OWN_FILES_AND_METRICS = `
  ALTER TABLE attempts ADD COLUMN name TEXT;
  CREATE INDEX attempts_by_name ON attempts (name) WHERE name IS NOT NULL;
  ALTER TABLE sweeps ADD COLUMN name TEXT;

  CREATE TABLE metric_sources (
    job_id TEXT NOT NULL, number INTEGER NOT NULL, source TEXT NOT NULL, state TEXT NOT NULL,
    PRIMARY KEY (job_id, number, source));

  CREATE TABLE own_files (job_id TEXT PRIMARY KEY, number INTEGER NOT NULL, paths TEXT NOT NULL, deleted TEXT NOT NULL)
`;

const EVENTS_AND_QUEUES = `
  CREATE TABLE events (
    seq {serial}, at BIGINT NOT NULL, project TEXT NOT NULL, owner TEXT NOT NULL, subject TEXT NOT NULL, kind TEXT NOT NULL);
  CREATE INDEX events_by_project ON events (project, seq);

  CREATE TABLE tended_queues (policy_path TEXT PRIMARY KEY, at BIGINT NOT NULL);
  ALTER TABLE attempts ADD COLUMN is_moved INTEGER NOT NULL DEFAULT 0;
  CREATE INDEX attempts_moved ON attempts (stage, sweep_id, seq) WHERE is_moved = 1
`;

const RESTARTS_AND_ORDER = `
  ALTER TABLE attempts ADD COLUMN priority_offset BIGINT NOT NULL DEFAULT 0;
  ALTER TABLE attempts ADD COLUMN ahead_of BIGINT;
  ALTER TABLE attempts ADD COLUMN lane TEXT;
  ALTER TABLE attempts ADD COLUMN is_parked INTEGER NOT NULL DEFAULT 0;
  ALTER TABLE attempts ADD COLUMN shared_gpu TEXT;
  ALTER TABLE attempts ADD COLUMN stop_reason TEXT;
  ALTER TABLE attempts ADD COLUMN run_group TEXT;
  CREATE INDEX attempts_by_position ON attempts (stage, is_parked, (priority_offset + COALESCE(ahead_of * 2 - 1, seq * 2)), seq)
    WHERE stage = 'waiting';
  CREATE INDEX attempts_by_lane ON attempts (stage, is_parked, policy_path, lane, (priority_offset + COALESCE(ahead_of * 2 - 1, seq * 2)), seq)
    WHERE stage = 'waiting';
  CREATE INDEX attempts_by_stop_reason ON attempts (stop_reason, sweep_id) WHERE stop_reason IS NOT NULL;

  CREATE TABLE dependencies (needs TEXT NOT NULL, subject TEXT NOT NULL, PRIMARY KEY (needs, subject));
  CREATE INDEX dependencies_by_subject ON dependencies (subject);

  CREATE TABLE rung_values (
    sweep_id TEXT NOT NULL, rung INTEGER NOT NULL, contender TEXT NOT NULL, value DOUBLE PRECISION, has_lost INTEGER NOT NULL,
    PRIMARY KEY (sweep_id, rung, contender))
`;

const REPORTS_AND_NOTIFICATIONS = `
  ALTER TABLE attempts ADD COLUMN script TEXT;
  ALTER TABLE attempts ADD COLUMN search_text TEXT;
  ALTER TABLE attempts ADD COLUMN started_at BIGINT;
  ALTER TABLE attempts ADD COLUMN ended_at BIGINT;
  ALTER TABLE attempts ADD COLUMN ended_hour INTEGER;
  ALTER TABLE attempts ADD COLUMN is_smoke INTEGER;
  ALTER TABLE attempts ADD COLUMN gpus_used DOUBLE PRECISION;
  ALTER TABLE attempts ADD COLUMN gpu_indices TEXT;
  ALTER TABLE attempts ADD COLUMN error_code TEXT;
  ALTER TABLE attempts ADD COLUMN has_file_trouble INTEGER NOT NULL DEFAULT 0;
  CREATE INDEX attempts_by_ending ON attempts (project, ended_at, latest, lifecycle, error_code, sweep_id, script, is_smoke);
  CREATE INDEX attempts_by_hour ON attempts
    (project, ended_hour, latest, lifecycle, error_code, stop_reason, sweep_id, script, is_smoke, ended_at, started_at, gpus_used);
  CREATE INDEX attempts_by_script ON attempts (project, script, seq);
  CREATE INDEX attempts_with_file_trouble ON attempts (has_file_trouble, ended_at) WHERE has_file_trouble = 1;
  CREATE INDEX attempts_unsummarized ON attempts (seq)
    WHERE (script IS NULL OR (ended_at IS NULL AND stage IN ('over', 'fetching')));

  CREATE TABLE notified_events (policy_path TEXT PRIMARY KEY, seq BIGINT NOT NULL);
  CREATE TABLE notifications (
    seq {serial}, project TEXT NOT NULL, identity TEXT NOT NULL, policy_path TEXT NOT NULL, message TEXT NOT NULL,
    state TEXT NOT NULL, created_at BIGINT NOT NULL, due_at BIGINT NOT NULL, tries INTEGER NOT NULL, failure TEXT,
    UNIQUE (project, identity));
  CREATE INDEX notifications_by_state ON notifications (policy_path, state, seq)
`;

const PROVIDERS_AND_RENTING = `
  ALTER TABLE rentals ADD COLUMN provider TEXT NOT NULL DEFAULT 'vast';
  ALTER TABLE rentals ADD COLUMN charges_due_at BIGINT;
  CREATE INDEX rentals_by_instance ON rentals (instance_id);
  CREATE INDEX rentals_by_age ON rentals (created_at);
  CREATE INDEX rentals_unsettled ON rentals (charges_due_at) WHERE charges_due_at IS NOT NULL;

  ALTER TABLE attempts ADD COLUMN may_rent INTEGER NOT NULL DEFAULT 0;
  ALTER TABLE attempts ADD COLUMN wants_rental INTEGER NOT NULL DEFAULT 0;
  CREATE INDEX attempts_that_may_rent ON attempts (may_rent, stage, is_parked, policy_path, sweep_id, lane, is_moved, wants_rental, seq)
    WHERE may_rent = 1 AND stage = 'waiting'
`;

const RESERVATIONS_AND_MODELS = `
  CREATE TABLE reservations (
    id TEXT PRIMARY KEY, project TEXT NOT NULL, owner TEXT NOT NULL, created_at BIGINT NOT NULL, target TEXT,
    workload TEXT, model_key TEXT, gpus TEXT, claimed_until BIGINT NOT NULL DEFAULT 0, failure TEXT);
  CREATE INDEX reservations_by_claim ON reservations (claimed_until);
  CREATE INDEX reservations_by_workload ON reservations (project, workload, created_at)
`;

const USERS_AND_TURNS = `
  ALTER TABLE tokens ADD COLUMN user_name TEXT;
  ALTER TABLE tokens ADD COLUMN project TEXT;
  ALTER TABLE tokens ADD COLUMN expires_at BIGINT;
  ALTER TABLE tokens ADD COLUMN last_used_at BIGINT;

  CREATE TABLE recent_use (
    owner TEXT PRIMARY KEY, gpu_seconds DOUBLE PRECISION NOT NULL, gpus DOUBLE PRECISION NOT NULL, at BIGINT NOT NULL);
  CREATE INDEX attempts_by_owner_in_line ON attempts
    (stage, is_parked, priority_offset, owner, (priority_offset + COALESCE(ahead_of * 2 - 1, seq * 2)), seq)
    WHERE stage = 'waiting';

  ALTER TABLE reservations ADD COLUMN gpu_count INTEGER;
  ALTER TABLE reservations ADD COLUMN ends_at BIGINT;

  CREATE TABLE drains (host TEXT PRIMARY KEY, since BIGINT NOT NULL, reason TEXT)
`;

/** Append only: a released migration never changes. */
export const MIGRATIONS: string[] = [
  FIRST_FORMAT,
  OWN_FILES_AND_METRICS,
  EVENTS_AND_QUEUES,
  RESTARTS_AND_ORDER,
  REPORTS_AND_NOTIFICATIONS,
  PROVIDERS_AND_RENTING,
  RESERVATIONS_AND_MODELS,
  USERS_AND_TURNS,
];

const TYPES = {
  sqlite: { serial: "INTEGER PRIMARY KEY AUTOINCREMENT", bytes: "BLOB" },
  postgres: { serial: "BIGSERIAL PRIMARY KEY", bytes: "BYTEA" },
};

/** Refuses a store from a later release. Reads only. */
export async function schemaVersion(db: Queries, dialect: Db["dialect"]): Promise<number> {
  const tables = await db.query(
    dialect === "sqlite"
      ? "SELECT 1 FROM sqlite_master WHERE name = 'schema_version'"
      : "SELECT 1 FROM pg_tables WHERE tablename = 'schema_version' AND schemaname = current_schema()",
  );
  if (tables.length === 0) return 0;
  const [{ version }] = await db.query<{ version: number }>("SELECT MAX(version) AS version FROM schema_version");
  if (version > MIGRATIONS.length) {
    const message = `The store has format ${version}, and this gpubroker knows formats up to ${MIGRATIONS.length}.`;
    throw new BrokerError("STORE_TOO_NEW", message, { hint: "Upgrade gpubroker. The store was not changed." });
  }
  return version;
}

export async function migrate(db: Db): Promise<void> {
  if (await schemaVersion(db, db.dialect) === MIGRATIONS.length) return;
  await db.transaction(async (tx) => {
    // Another process may have migrated while this one waited for the transaction.
    const from = await schemaVersion(tx, db.dialect);
    if (from === 0) await tx.query("CREATE TABLE schema_version (version INTEGER PRIMARY KEY)");
    for (let version = from + 1; version <= MIGRATIONS.length; version++) {
      const sql = MIGRATIONS[version - 1].replace(
        /\{(serial|bytes)\}/g,
        (_, type: "serial") => TYPES[db.dialect][type],
      );
      for (const statement of sql.split(";")) await tx.query(statement);
      await tx.query("INSERT INTO schema_version (version) VALUES (?)", [version]);
    }
    if (from === 0) await tx.query("INSERT INTO settings (name, value) VALUES ('store_id', ?)", [randomToken(16)]);
  }, { durable: true });
}

/** Tells this store's workspaces on a host from those of another machine with a project at the same path. */
export async function storeId(db: Queries): Promise<string> {
  const [{ value }] = await db.query<{ value: string }>("SELECT value FROM settings WHERE name = 'store_id'");
  return value;
}
