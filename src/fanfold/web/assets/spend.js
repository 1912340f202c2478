// Spend over time: dollars where every price is known, else tokens.

function drawSpend() {
  const { usage, budget } = run.head;
  const priced = usage.cost_usd != null;
  const total = usage.input_tokens + usage.output_tokens;
  const mark = usage.estimated ? " (estimated)" : "";
  fill(byId("spent"), total > 0 && `${compact(usage.input_tokens)} tokens in, ${compact(usage.output_tokens)} out${mark}`);
  const points = run.spend.map(([time, tokens, money]) => [time, priced ? money : tokens]);
  const most = Math.max(0, ...points.map(([, amount]) => amount));
  if (!most) return fill(byId("chart"), note("No usage has been reported."));
  const limit = priced && budget && budget < 4 * most ? budget : 0;
  const top = Math.max(most, limit);
  const { end } = axis();
  const x = (time) => ((100 * time) / end).toFixed(2);
  const y = (amount) => (100 - (100 * amount) / top).toFixed(2);
  const line = `M0 100${points.map(([time, amount]) => `H${x(time)}V${y(amount)}`).join("")}H${x(now())}`;
  const label = priced ? dollars : compact;
  const picture = { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img" };
  fill(byId("chart"),
    span("scale", span("", label(top)), span("", priced ? "$0" : "0")),
    svg("svg", { ...picture, "aria-label": `${cost(usage)} in ${clock(now())}` },
      svg("path", { class: "rule", d: "M0 0H100M0 50H100M0 100H100" }),
      svg("path", { class: "area", d: `${line}V100Z` }),
      svg("path", { class: "curve", d: line }),
      limit && svg("path", { class: "limit", d: `M0 ${y(limit)}H100` }, svg("title", {}, "The budget"))),
    span("times", span("", "0:00"), span("", clock(end))));
}
