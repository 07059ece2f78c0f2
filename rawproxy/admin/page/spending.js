// What each client has spent, how near it is to its quotas, and which users and targets the money went to.
"use strict";

const NEARLY_SPENT = 0.8;
const MAX_EXTRA_DIGITS = 6;

const utc = (time) => `${time.slice(0, 16).replace("T", " ")} UTC`;

// `period` is "today" or "this_month". A cost that is not known is never shown as $0.
function spentCell(spent, period) {
  const cost = spent[`cost_${period}`];
  const requests = spent[`requests_${period}`];
  const tokens = spent[`tokens_${period}`];
  const unpriced = spent[`unpriced_requests_${period}`];
  if (requests === null) return cell(element("b", "", "unknown"), small("the store has not been read"));
  if (!requests && !tokens && !cost) return cell("–");
  // A request is counted when it starts, but is priced only when it ends.
  if (!cost && !tokens && !unpriced) return cell("nothing billed yet", small(plural(requests, "request")));
  return cell(
    element("b", "", cost === null ? "unpriced" : dollars(cost)),
    element("small", "", figure(`${plural(tokens, "token")},`), " ", figure(plural(requests, "request"))),
    cost !== null && unpriced && small(`plus ${count(unpriced)} unpriced`),
  );
}

// The limit is shown in full. What is used gets as many digits as it takes to show that it differs from the limit.
function dollarsOf(used, limit) {
  let extra = 0;
  while (used !== limit && dollars(used, extra) === dollars(limit, extra) && extra < MAX_EXTRA_DIGITS) extra += 1;
  return `${dollars(used, extra)} of ${dollars(limit, MAX_EXTRA_DIGITS)}`;
}

// It is rounded down, so that 100% means spent. Floating point makes 0.29 × 100 a hair less than 29, so that is undone.
const wholePercent = (share) => Math.floor(Number((share * 100).toPrecision(14)));

function quotaBar([setting, { limit, used, share, resets_at }]) {
  const name = element("span", "", setting.replaceAll("_", " "));
  const isCost = setting.startsWith("cost");
  if (used === null) {
    return element("div", "quota warn", name, figure(`unknown of ${isCost ? dollars(limit) : count(limit)}`));
  }
  const bar = element("progress");
  bar.setAttribute("value", Math.min(share, 1));
  bar.setAttribute("aria-label", setting);
  const amounts = isCost ? dollarsOf(used, limit) : `${count(used)} of ${count(limit)}`;
  const resets = share >= 1 && resets_at && small(`spent; resets ${utc(resets_at)}`);
  let tone = "";
  if (share >= NEARLY_SPENT) tone = share >= 1 ? "bad" : "warn";
  return element("div", `quota ${tone}`, name, figure(`${amounts} (${wholePercent(share)}%)`), bar, resets);
}

// `spender` is a client or a user.
function spenderRow(heading, spender) {
  const bars = Object.entries(spender.quotas ?? {}).map(quotaBar);
  const quotas = bars.length ? cell(...bars) : element("td", "none", "none");
  return element("tr", "", heading, spentCell(spender, "today"), spentCell(spender, "this_month"), quotas);
}

// Whoever is nearest to a quota comes first, and then whoever has spent most.
const standing = (spender) => ({
  share: largest(Object.values(spender.quotas ?? {}), "share"),
  cost: spender.cost_this_month ?? 0,
  tokens: spender.tokens_this_month ?? 0,
});
const byStanding = (a, b) => b.share - a.share || b.cost - a.cost || b.tokens - a.tokens;

function clientRow({ name, client, faults }) {
  const heading = element(
    "th",
    "",
    element("div", "", name),
    small(`${plural(client.streams, "stream")} open`),
    small(`${plural(client.requests_last_minute, "request")} in the last minute`),
    faults && chip("warn", `${count(sum(faults, "count"))} refused`),
    faults && small(`the last with ${faults.at(-1).last}`),
  );
  return spenderRow(heading, client);
}

function drawClients(clients, history) {
  const faults = valuesByName(history.faults);
  const items = Object.entries(clients).map(([name, client]) => ({
    name,
    client,
    faults: faults.get(name),
    ...standing(client),
  }));
  drawItems("clients", items.sort(byStanding), clientRow);
}

function drawTopUsers(clients) {
  const items = Object.entries(clients).flatMap(([client, { top_users = [] }]) =>
    top_users.map((spent) => ({ name: `${spent.user ?? ""} ${client}`, client, spent, ...standing(spent) })),
  );
  drawItems("users", items.sort(byStanding), ({ client, spent }) =>
    spenderRow(element("th", "", element("div", "", spent.user ?? "(no user named)"), small(client)), spent),
  );
}

function drawTopTargets(targets) {
  const items = targets.map((spent) => ({ name: spent.target, spent }));
  drawItems("costs", items, ({ name, spent }) =>
    element("tr", "", element("th", "", name), spentCell(spent, "today"), spentCell(spent, "this_month")),
  );
}
