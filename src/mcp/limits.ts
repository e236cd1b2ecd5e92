import { BrokerError } from "../errors/error.ts";

export const MAX_REQUEST_BYTES = 8 * 1024 * 1024;
const MAX_DEPTH = 64;

export function tooLarge(): BrokerError {
  return new BrokerError("LIMIT_EXCEEDED", "The request is larger than 8 MiB, the limit.", {
    hint: "Put large data in a file in the project, and send its path.",
  });
}

/** Looks at the text, so that a hostile depth never reaches code that recurses. */
export function tooDeep(json: string): BrokerError | null {
  let depth = 0;
  for (let at = 0; at < json.length; at++) {
    const character = json[at];
    if (character === '"') { for (at++; at < json.length && json[at] !== '"'; at++) if (json[at] === "\\") at++; }
    else if (character === "}" || character === "]") depth--;
    else if ((character === "{" || character === "[") && ++depth > MAX_DEPTH) {
      return new BrokerError("LIMIT_EXCEEDED", "The request's JSON is nested more than 64 deep, the limit.", {
        hint: "Flatten it.",
      });
    }
  }
  return null;
}

/** The request's id, from the two ends of a message that is not going to be parsed. */
export function guessRequestId(head: string, tail: string): string | number | null {
  const value = String.raw`"id"\s*:\s*(-?\d{1,15}|"[\w .:-]{0,100}")`;
  const found = new RegExp(`^[^{]*\\{[^{[]*?${value}`).exec(head) ??
    new RegExp(`${value}[^{}[\\]]*\\}\\s*$`).exec(tail);
  return found ? JSON.parse(found[1]) : null;
}

export function rpcRefusal(id: string | number | null, { body }: BrokerError): object {
  return { jsonrpc: "2.0", id, error: { code: -32600, message: `${body.code}: ${body.message}`, data: body } };
}
