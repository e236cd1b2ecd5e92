interface CodeInfo {
  retryable: boolean;
  meaning: string;
}

const again = (meaning: string): CodeInfo => ({ retryable: true, meaning });
const final = (meaning: string): CodeInfo => ({ retryable: false, meaning });

export const CODES = {
  DPKG_LOCK_CONTENTION: again("Another package manager is running on the host."),
  NODE_UNREACHABLE: again("The host did not answer. Its jobs go on."),
  TLS_PROXY_FAILURE: again("A proxy or a certificate check broke a download."),
  NO_FREE_GPU: again("Every suitable GPU is in use, or the project holds `max_gpus`."),
  RATE_LIMITED: again("Too many requests, for the token or for the model."),
  PROVIDER_UNAVAILABLE: again("The cloud provider failed or did not answer."),
  SERVER_UNREACHABLE: again("The broker at `GPU_BROKER_SERVER` did not answer. Its jobs go on."),
  STORE_UNAVAILABLE: again("The store cannot be used at the moment. Running jobs are untouched."),
  WORKLOAD_INTERRUPTED: again("The work was ended from outside: a dead model server, a reboot, preemption."),

  NVML_VERSION_MISMATCH: final("The NVIDIA driver was upgraded and the old kernel module is still loaded."),
  DRIVER_LIBRARY_MISMATCH: final("The driver is too old for the job's CUDA libraries."),
  DOCKER_SOCKET_PERMISSION_DENIED: final("The login may not use Docker."),
  GPU_UNAVAILABLE: final("No driver, no device, or a faulted GPU."),
  SSH_AUTH_FAILED: final("The host refused the login."),
  HOST_KEY_CHANGED: final("The host's SSH key is not the recorded one."),
  HOST_KEY_UNKNOWN: final("The host's SSH key has never been recorded."),
  DISK_FULL: final("A disk or a quota is full."),
  PYTHON_UNAVAILABLE: final("The host lacks Python 3.9+ or the interpreter that the policy names."),
  HOST_ERROR: final("A file or process operation failed, on a host or on this machine."),

  INSUFFICIENT_VRAM: final("The GPU has too little memory for the job."),
  HOST_OUT_OF_MEMORY: final("The host ran out of RAM, or of shared memory in `/dev/shm`."),
  CUDA_ARCH_UNSUPPORTED: final("The job's libraries were not built for this GPU."),
  LIBRARY_VERSION_MISMATCH: final("A compiled package was built against another torch, CUDA toolkit or NumPy."),
  TOO_FEW_GPUS: final("The code asks for a GPU that the job was not given."),
  PORT_IN_USE: final("Another process holds a port that the job listens on."),
  DOWNLOAD_AUTH_FAILED: final("A gated or private model or data set was refused."),
  PYTHON_MODULE_MISSING: final("The job's interpreter lacks a module, or a command."),
  ENVIRONMENT_FAILED: final("The project's environment could not be built. The job's log is the build's output."),
  GUARD_VIOLATION: final("The guard refused the script, or something that it did."),
  TIME_LIMIT_EXCEEDED: final("The job reached its time limit."),
  JOB_STALLED: final("The job showed no log, metric, file or GPU activity for as long as its launch allowed."),
  DEPENDENCY_FAILED: final("A job that this one waited for did not succeed."),
  JOB_FAILED: final("The job failed for no known cause."),

  RESERVATION_EXPIRED: final("The reservation has expired or was released."),
  TASK_CANCELLED: final("The inference task was cancelled, or the request's client has left."),
  HANDLE_SIGNATURE_INVALID: final("The handle is malformed, altered, or signed with another secret."),
  HANDLE_SCOPE_INVALID: final("The handle is of the wrong kind."),
  JOB_NOT_FOUND: final("No such job, sweep, task, reservation, model or rental."),

  INVALID_ARGUMENT: final("An argument is missing, malformed or contradictory."),
  LIMIT_EXCEEDED: final("A fixed limit on size or count was passed."),
  POLICY_INVALID: final("The policy file is missing or cannot be read."),
  POLICY_NOT_APPROVED: final("The policy has never been approved, or has changed since."),
  POLICY_DENIED: final("The policy, or the caller's token, does not allow this."),
  APPROVAL_REQUIRED: final("Only a human can do this."),
  SMOKE_REQUIRED: final("A main job needs a successful smoke job, or a reason to skip it."),
  FINGERPRINT_MISMATCH: final("The process is not the one that was inspected."),
  BUDGET_EXCEEDED: final("The rental would pass the approved budget."),
  QUOTA_EXCEEDED: final("The user's `max_gpus` or `max_usd` under `[users]` has no room for this."),
  OFFER_UNAVAILABLE: final("The offer is gone, or its machine never became usable."),
  PROVIDER_AUTH_FAILED: final("The cloud provider's API key is missing, wrong or expired."),
  RENTAL_IN_USE: final("The rental has running jobs, a reservation, or outputs that are not home."),
  UNAUTHENTICATED: final("The HTTP request has no valid bearer token."),
  STORE_TOO_NEW: final("A later version of gpubroker wrote the store."),
  VERSION_MISMATCH: final("The broker at `GPU_BROKER_SERVER` is another version of gpubroker than this one."),
  INTERNAL_ERROR: final("A fault in gpubroker."),
} as const satisfies Record<string, CodeInfo>;

export type ErrorCode = keyof typeof CODES;
