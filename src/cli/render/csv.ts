/** A spreadsheet would run a cell that starts so, or would turn it into a number or a date. */
const NOT_TAKEN_AS_TEXT = /^[\s=+\-@'＝＋－＠]|^[\d.,:/ -]+(e[+-]?\d+)?$|^(true|false)$/i;

function cellOf(value: string | number): string {
  if (typeof value === "number") return String(value);
  const text = NOT_TAKEN_AS_TEXT.test(value) ? `'${value}` : value;
  return /[",;\s]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

/** Lines of CSV in which a text stays a text: one that would not is given a leading apostrophe. */
export function csvLines(rows: (string | number)[][]): string[] {
  return rows.map((row) => row.map(cellOf).join(","));
}
