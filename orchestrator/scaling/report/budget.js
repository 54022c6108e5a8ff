// The best size for any budget. `optimum` has the formulas of `Law` in law.py, and a test compares them.

function optimum([E, A, B, alpha, beta, k], flops) {
  const product = Math.log(flops / 6);
  const balance = (k * Math.log((alpha * A) / (beta * B)) + beta * product) / (alpha + beta);
  const params = Math.exp(Math.min(Math.max(balance, 0), product));
  const tokens = flops / 6 / params;
  return { params, tokens, loss: E + (A / params ** (alpha / k) + B / tokens ** (beta / k)) ** k };
}

/** The page holds the intervals for ten budgets in each decade, and reads between them. Beyond them it has none. */
function intervals({ budgets, params, loss }, flops) {
  if (flops < budgets[0] || flops > budgets.at(-1)) return null;
  const after = Math.max(1, budgets.findIndex((each) => each >= flops));
  const share = Math.log(flops / budgets[after - 1]) / Math.log(budgets[after] / budgets[after - 1]);
  const read = (ends) => ends[after - 1] ** (1 - share) * ends[after] ** share;
  const sizes = params.map(read);
  return { params: sizes, tokens: sizes.toReversed().map((size) => flops / 6 / size), loss: loss.map(read) };
}

function answerTable(fit, flops) {
  const [best, ranges] = [optimum(fit.law, flops), intervals(fit, flops)];
  const size = fit.isoflop && fit.isoflop[0] * flops ** fit.isoflop[1];
  const byIsoflop = size ? { params: abbreviated(size), tokens: abbreviated(flops / 6 / size), loss: "" } : null;
  const line = (key, label, spell) => {
    const range = ranges?.[key].map((end) => spell(end)).join(" to ") ?? "too far to tell";
    const cells = [label, element("b", [spell(best[key])]), range, ...(size ? [byIsoflop[key]] : [])];
    return element("tr", cells.map((cell) => element("td", [cell])));
  };
  const headers = ["", "by the law", "95% interval", ...(size ? ["by IsoFLOP"] : [])];
  return element("div", [element("table", [
    element("tr", headers.map((header) => element("th", [header]))),
    line("params", "parameters", abbreviated),
    line("tokens", "tokens", abbreviated),
    line("loss", "loss", (loss) => loss.toPrecision(4)),
  ])], { className: "wide" });
}

function remark(fit, flops) {
  const far = flops > 1.1 * fit.largest ? `That is ${spelt(rounded(flops / fit.largest, 2))} times the largest run. ` : "";
  return `${far}The interval of the loss is for one run.`;
}

function showBudget() {
  const box = document.getElementById("budget");
  if (!box) return;
  const [typed, slider] = box.querySelectorAll("input");
  const [fit, flops] = [view.group.fit, parseNumber(typed.value.trim())];
  const isBudget = flops > 6 && flops < Infinity;
  const status = box.querySelector("[role=status]");
  patchChildren(box.querySelector("output"), fit && isBudget ? [answerTable(fit, flops)] : []);
  if (!fit) status.textContent = "This group has no law yet.";
  else status.textContent = isBudget ? remark(fit, flops) : "Give FLOPs, such as 1e21.";
  const largest = Math.round(Math.log10(DATA.groups.find((group) => group.fit).fit.largest));
  Object.assign(slider, { min: largest - 3, max: largest + 4 });
  if (isBudget) slider.value = Math.log10(flops);
}

function startBudget() {
  onEvent("input", "#budget input", (field) => {
    if (field.type === "range") document.querySelector("[name=budget]").value = scientific(10 ** field.value, 2);
    showBudget();
  });
  for (const change of ["group", "data"]) view.addEventListener(change, showBudget);
  showBudget();
}
