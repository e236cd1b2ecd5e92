/** All that the rest of the program may ask of the `attempts` table, by name. The SQL is in `store/`. */
export * from "./store/changes.ts";
export * from "./store/dependencies.ts";
export * from "./store/find.ts";
export * from "./store/line.ts";
export * from "./store/listing.ts";
export * from "./store/order.ts";
export * from "./store/period.ts";
export * from "./store/queries.ts";
export { type RecentUse, recentUse } from "./store/recent_use.ts";
export * from "./store/renting.ts";
export * from "./store/runs.ts";
export { fillSummaries } from "./store/summary.ts";
