// What each tenant has used since the cluster started.

import { empty, h, heading, table } from "./dom.js";
import { count, share, time } from "./format.js";

const TITLES = [
  "Tenant",
  ">Requests",
  ">Tokens in",
  ">Tokens out",
  ">Refused",
  ">TTFT p90",
  ">ITL p90",
  ">Met objectives",
];

export function usagePanel({ caller, tenants, cluster }) {
  const title = heading("Usage by tenant", h("span.muted", {}, "since the cluster started"));
  const rows = tenants.map((tenant) => {
    const refused = Object.values(tenant.refusals).reduce((sum, each) => sum + each, 0);
    const counts = [tenant.requests, tenant.prompt_tokens, tenant.generated_tokens, refused].map(count);
    const times = [tenant.ttft_p90_s, tenant.itl_p90_s].map(time);
    return { key: tenant.name, cells: [tenant.name, ...counts, ...times, share(tenant.met_share)] };
  });
  const titles = rows.length ? TITLES : TITLES.slice(0, 5);
  if (cluster && !rows.length) {
    const { requests, prompt_tokens, generated_tokens, refused } = cluster.counters;
    const cells = ["The whole cluster", ...[requests, prompt_tokens, generated_tokens, refused].map(count)];
    rows.push({ key: " ", cells });
  }
  if (!rows.length)
    return [
      title,
      empty(caller.name ? "This key has used nothing yet." : "Only a key with a name is counted by itself."),
    ];
  const note = !caller.has_key && h("p.muted", {}, "The cluster has no API keys, so all its callers are one tenant.");
  return [title, table("Usage by tenant", titles, rows), note];
}
