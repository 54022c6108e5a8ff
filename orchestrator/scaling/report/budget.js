// The best size for any budget. These are the formulas of `Law` in law.py, and a test compares them.

function optimum([E, A, B, alpha, beta, k = 1], flops) {
  const product = Math.log(flops / 6);
  const balance = (k * Math.log((alpha * A) / (beta * B)) + beta * product) / (alpha + beta);
  const params = Math.exp(Math.min(Math.max(balance, 0), product));
  const tokens = flops / 6 / params;
  return { params, tokens, loss: E + (A / params ** (alpha / k) + B / tokens ** (beta / k)) ** k };
}

function quantile(sorted, share) {
  const place = share * (sorted.length - 1);
  const [below, above] = [sorted[Math.floor(place)], sorted[Math.ceil(place)]];
  return below + (above - below) * (place % 1);
}

function answerTable(fit, flops) {
  const best = optimum(fit.law, flops);
  const resampled = fit.resampled.map((law) => optimum(law, flops));
  const size = fit.isoflop && fit.isoflop[0] * flops ** fit.isoflop[1];
  const byIsoflop = size ? { params: abbreviated(size), tokens: abbreviated(flops / 6 / size), loss: "" } : null;
  const line = (key, label, spell) => {
    const samples = Float64Array.from(resampled, (each) => each[key]).sort();
    const range = [0.025, 0.975].map((share) => spell(quantile(samples, share))).join(" to ");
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

function remarks(fit, flops) {
  const [plain, coupled] = [fit.law, fit.form].map((law) => optimum(law, flops).params);
  return [
    flops > 1.1 * fit.largest && `That is ${spelt(rounded(flops / fit.largest, 2))} times the largest run.`,
    Math.max(plain / coupled, coupled / plain) > 1.1 && `The coupled form puts the optimum at ${abbreviated(coupled)} parameters.`,
  ].filter(Boolean).join(" ");
}

function startBudget(box) {
  const [typed, group, slider] = box.querySelectorAll("input, select");
  const answer = () => {
    const [fit, flops] = [DATA.laws[group.value], parseNumber(typed.value.trim())];
    const isBudget = flops > 6 && flops < Infinity;
    box.querySelector("output").replaceChildren(isBudget ? answerTable(fit, flops) : "");
    box.querySelector("[role=status]").textContent = isBudget ? remarks(fit, flops) : "Give FLOPs, such as 1e21.";
    if (isBudget) slider.value = Math.log10(flops);
  };
  const largest = Math.round(Math.log10(DATA.laws[group.value].largest));
  Object.assign(slider, { min: largest - 3, max: largest + 4 });
  slider.oninput = () => {
    typed.value = scientific(10 ** slider.value, 2);
    answer();
  };
  typed.oninput = group.onchange = answer;
  typed.value = scientific(Number(typed.value), 6);
  answer();
}
