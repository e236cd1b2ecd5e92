import type { Command } from "commander";
import { PROVIDERS } from "../../../base/providers.ts";
import { usd } from "../../../base/text.ts";
import { invalidArgument } from "../../../errors/error.ts";
import { cheapestOffer, quoteRental } from "../../../tools/rentals/quotes.ts";
import { rentNode } from "../../../tools/rentals/rent_node.ts";
import { parseNumber, toolFlags } from "../../flags.ts";
import { Exit, note, styled } from "../../render/output.ts";
import { confirmOrExit } from "../../render/prompt.ts";
import { budgetLines, rentalLines } from "../../render/rental_text.ts";
import { type Session, withSession } from "../../session.ts";

/** The offer that the command names, or else the cheapest with the GPU that it names. */
async function chosenOffer(session: Session, command: Command): Promise<string> {
  const { gpu, gpuCount, hours, image, diskGb } = command.opts();
  if ((gpu === undefined) === (command.args[0] === undefined) || (gpuCount !== undefined && gpu === undefined)) {
    throw invalidArgument(
      "Name either an offer or a GPU.",
      "As in `gpubroker rent 18273645`, or `gpubroker rent --gpu rtx4090`.",
    );
  }
  if (gpu === undefined) return command.args[0];
  if (gpuCount !== undefined && !(Number.isInteger(gpuCount) && gpuCount > 0)) {
    throw invalidArgument("--gpu-count must be a whole number above 0.", "Leave it out for any number.");
  }
  return (await session.call(cheapestOffer, { gpu, gpu_count: gpuCount, hours, image, disk_gb: diskGb })).offer_id;
}

export function define(command: Command): void {
  command.argument("[offer_id]", "from `gpubroker search`")
    .option("--gpu <name>", "instead of an offer: the cheapest with this GPU, such as rtx4090")
    .option("--gpu-count <n>", "with --gpu: exactly this many", parseNumber)
    .option("--yes", "rent without asking");
  const flags = toolFlags(command, rentNode, { omit: ["offer_id"] });
  withSession(command, async (session) => {
    const { yes, requestKey } = command.opts();
    const input = { ...flags(), offer_id: await chosenOffer(session, command) };
    // With --yes, a refusal is left to the renting itself. With a key too, that may only be a repeat.
    const quoted = !(yes && requestKey) &&
      await session.call(quoteRental, input).catch((error) => yes ? null : Promise.reject(error));
    if (quoted) {
      const { provider, gpu_count, model, price, hours, image, worst, keep_stopped_hours, idle_minutes } = quoted;
      note(
        `${gpu_count}× ${model} from ${PROVIDERS[provider].title} at ${
          usd(price)
        } an hour, for up to ${hours} h, with ${image}`,
        [
          styled("bold", `At worst ${usd(worst.total)}`),
          `: ${usd(worst.compute)} running, ${usd(worst.storage)} for ${keep_stopped_hours} h stopped, ${
            usd(worst.bandwidth)
          } allowed for bandwidth.`,
        ],
        `It ends itself at the deadline, or after ${idle_minutes} idle minutes. If outputs are not home by then, it only stops.`,
        "A stopped instance may not get its GPU back, and its storage bills until some gpubroker runs again.",
      );
      await confirmOrExit("Rent it?", { yes });
    }
    const rental = await session.call(rentNode, input);
    const next = rental.state === "starting" ? [`Next: gpubroker wait ${rental.node_id}`] : [];
    session.report(rental, () => [...rentalLines(rental), ...budgetLines(rental.budget), ...next]);
    if (rental.error) throw new Exit(1);
  });
}
