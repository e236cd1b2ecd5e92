import { closest, distance } from "fastest-levenshtein";

/** " Did you mean …?" when a known word is near enough, else nothing. */
export function didYouMean(word: string, known: readonly string[]): string {
  if (known.length === 0 || word.length > 200) return "";
  const typed = word.toLowerCase();
  const lowered = known.map((name) => name.toLowerCase());
  const nearest = closest(typed, lowered);
  const match = distance(typed, nearest) <= Math.max(2, typed.length / 3)
    ? nearest
    : lowered.find((name) => typed.length > 2 && (name.includes(typed) || typed.includes(name)));
  return match ? ` Did you mean ${known[lowered.indexOf(match)]}?` : "";
}
