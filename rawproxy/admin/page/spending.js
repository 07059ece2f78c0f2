// The clients' side: what each has spent, against its quotas, and which targets the money went to.
"use strict";

const NEARLY_SPENT = 0.8;

// What has no price is never shown as a cost of 0.
function spentCell(spent, when) {
  const [cost, requests, tokens, unpriced] = ["cost", "requests", "tokens", "unpriced_requests"].map(
    (field) => spent[`${field}_${when}`],
  );
  if (!requests && !tokens && !cost) return cell("–");
  const amount = cost === null ? "unpriced" : dollars(cost);
  return cell(
    element("b", "", amount),
    element("small", "", figure(`${plural(tokens, "token")},`), " ", figure(plural(requests, "request"))),
    cost !== null && unpriced && small(`plus ${count(unpriced)} unpriced`),
  );
}

function quotaBar([setting, { limit, used, share, resets_at }]) {
  const show = setting.startsWith("cost") ? dollars : brief;
  const tone = share >= 1 ? "bad" : share >= NEARLY_SPENT ? "warn" : "";
  const bar = element("progress");
  bar.setAttribute("value", Math.min(share, 1));
  bar.setAttribute("aria-label", setting);
  const amounts = figure(`${show(used)} of ${show(limit)} (${Math.floor(share * 100)}%)`);
  const resets = share >= 1 && resets_at && small(`spent; resets ${utc(resets_at)}`);
  return element("div", `quota ${tone}`, element("span", "", setting.replaceAll("_", " ")), amounts, bar, resets);
}

const utc = (when) => `${when.slice(0, 16).replace("T", " ")} UTC`;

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
  const bars = Object.entries(client.quotas).map(quotaBar);
  const quotas = bars.length ? cell(...bars) : element("td", "none", "none");
  return element("tr", "", heading, spentCell(client, "today"), spentCell(client, "this_month"), quotas);
}

function drawClients(clients, history) {
  const faults = gather(history.faults);
  const items = Object.entries(clients).map(([name, client]) => {
    return { name, client, faults: faults.get(name), share: most(Object.values(client.quotas), "share") };
  });
  const more = (field) => (a, b) => (b.client[field] ?? 0) - (a.client[field] ?? 0);
  const [dearer, busier] = [more("cost_this_month"), more("tokens_this_month")];
  fill("#clients", items.sort((a, b) => b.share - a.share || dearer(a, b) || busier(a, b)), clientRow);
}

function drawCosts(targets) {
  const items = targets.map((spent) => ({ name: spent.target, spent }));
  fill("#costs", items, ({ name, spent }) =>
    element("tr", "", element("th", "", name), spentCell(spent, "today"), spentCell(spent, "this_month")),
  );
}
