import { Shared } from "./shared.ts";
import { authorization, token } from "./token.ts";

export type ConnectionState = "connecting" | "live" | "lost" | "refused";

export const connection = new Shared<ConnectionState>("connecting");
/** The `seq` of the project's newest event. */
export const lastEvent = new Shared("");

/** The server repeats itself every three seconds. */
const SILENCE_MS = 10_000;
const RETRY_MS = 1500;

/** A refusal stands until the token changes, so that news of the old stream does not take the sign-in form away. */
function noteStream(state: ConnectionState): void {
  if (connection.value !== "refused") connection.set(state);
}

/** Follows the server's events until the stream ends. `EventSource` is of no use here, since it cannot send a token. */
async function follow(attempt: AbortController): Promise<ConnectionState> {
  let watchdog = setTimeout(() => attempt.abort(), SILENCE_MS);
  try {
    const response = await fetch("/ui/events", { headers: authorization(), signal: attempt.signal });
    if (!response.ok) return [401, 403].includes(response.status) ? "refused" : "lost";
    const reader = response.body!.pipeThrough(new TextDecoderStream()).getReader();
    for (let read = await reader.read(); !read.done; read = await reader.read()) {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => attempt.abort(), SILENCE_MS);
      noteStream("live");
      lastEvent.set(read.value);
    }
    return "lost";
  } catch {
    return "lost";
  } finally {
    clearTimeout(watchdog);
  }
}

/** A hidden tab gives its stream up, because a browser has only six connections for all tabs of one server. */
export function stayConnected(): void {
  let current = new AbortController();
  const connect = async (): Promise<void> => {
    const previous = current;
    const attempt = current = new AbortController();
    previous.abort();
    if (!token.value) return connection.set("refused");
    if (document.hidden) return;
    const ending = await follow(attempt);
    if (attempt !== current) return;
    noteStream(ending);
    if (ending === "lost") setTimeout(() => attempt === current && connect(), RETRY_MS);
  };
  token.subscribe(() => {
    connection.set("connecting");
    connect();
  });
  document.addEventListener("visibilitychange", connect);
  connect();
}
