import { z } from "zod";
import { quote } from "../../base/text.ts";
import { findOffers } from "../../cloud/offers.ts";
import { cloudOf, quoteFor } from "../../cloud/quote.ts";
import { BrokerError } from "../../errors/error.ts";
import { defineView } from "../dashboard/view.ts";
import { id } from "../parameters.ts";
import { rentNode } from "./rent_node.ts";

/** What `gpubroker rent` asks before it rents. Neither commits anything. */

const terms = rentNode.input.pick({ hours: true, image: true, disk_gb: true });

export const cheapestOffer = defineView({
  name: "cheapest_offer",
  description: "The cheapest offer that has this GPU, and that the policy allows.",
  input: terms.extend({ gpu: id, gpu_count: z.int().positive().optional() }),
  async run({ gpu, gpu_count: gpuCount, hours, image, disk_gb: diskGb }, { broker }) {
    const policy = await broker.policy.forNewWork();
    const { max_price_per_hour } = cloudOf(broker, policy);
    const { offers, failures } = await findOffers(broker, policy.settings, {
      model: gpu,
      gpuCount,
      hours,
      image,
      diskGb,
    });
    // Vast.ai can be searched without a key.
    const best = offers.find(({ provider }) => broker.providers[provider].keyPrints().length > 0) ?? offers[0];
    if (best) return { offer_id: best.id };
    const message = `No usable ${quote(gpu)} is on offer within max_price_per_hour = ${max_price_per_hour}.`;
    throw new BrokerError("OFFER_UNAVAILABLE", [message, ...failures.map(({ message }) => message)].join(" "), {
      hint: "`gpubroker search --gpu NAME --max-price 99` shows what it costs.",
    });
  },
});

export const quoteRental = defineView({
  name: "quote_rental",
  description: "What renting an offer would cost at worst. It is refused as the renting would be.",
  input: rentNode.input,
  async run(input, { broker, caller }) {
    const { offer, hours, image, worst, cloud } = await quoteFor(
      broker,
      await broker.policy.forNewWork(),
      caller.user,
      input,
    );
    const { provider, gpuCount, model, price } = offer;
    const { keep_stopped_hours, idle_minutes } = cloud;
    return { provider, gpu_count: gpuCount, model, price, hours, image, worst, keep_stopped_hours, idle_minutes };
  },
});
