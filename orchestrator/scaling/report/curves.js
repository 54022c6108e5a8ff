// Loss curves: a few are compared in colour and read at a step, above the others in grey.

const MOST_COMPARED = 8;
const MOST_IN_GREY = 120;

/** The loss on the straight line between two points, or the last one without a step. */
function lossAt({ x, y }, step) {
  if (!step) return y.at(-1);
  const after = x.findIndex((each) => each >= step);
  if (after < 0 || x[after] === step) return y[after];
  return after ? y[after - 1] + ((y[after] - y[after - 1]) * (step - x[after - 1])) / (x[after] - x[after - 1]) : undefined;
}

/** A centred moving average. It narrows at the start, where the loss falls fast. */
function smoothed(curve) {
  const { x, y } = curve;
  const around = (n) => {
    const reach = Math.floor(Math.min(n / 5, y.length / 25));
    return mean(y.slice(n - reach, n + reach + 1));
  };
  return (curve.smoothed ??= { x, y: y.map((_, n) => around(n)) });
}

/** All of a few. Of many, the best row of each size in the chosen group, from the smallest size to the largest. */
function representatives(matching) {
  if (matching.length <= MOST_COMPARED) return matching;
  const own = matching.filter((curve) => view.group.rows.includes(curve.rows[0][0]));
  const curves = own.length ? own : matching;
  const final = (curve) => {
    const result = DATA.results[curve.rows[0][0]];
    return (DATA.isOneMinus ? 1 - (result ?? 0) : result) ?? curve.y.at(-1);
  };
  const ranked = curves.toSorted((a, b) => final(a) - final(b));
  const bests = [...new Map(ranked.toReversed().map((curve) => [curve.shade, curve])).values()];
  return bests.length < 2 ? ranked.slice(0, MOST_COMPARED) : spread(bests.sort((a, b) => a.shade - b.shade), MOST_COMPARED);
}

function spread(items, most) {
  return items.length <= most ? items : Array.from({ length: most }, (_, n) => items[Math.round((n * (items.length - 1)) / (most - 1))]);
}

function forecastTrace(curve, last, chart, color) {
  const forecast = DATA.forecasts[curve.rows[0][0]];
  if (!forecast || forecast.validated !== (chart.title === "Validation loss")) return [];
  const { step, value, low, high } = forecast;
  const error_y = { array: [high - value], arrayminus: [value - low], color, thickness: 1.5 };
  return [
    { x: [curve.x.at(-1), step], y: [last, value], mode: "lines", hoverinfo: "skip", line: { color, width: 1.5, dash: "dot" } },
    { x: [step], y: [value], mode: "markers", marker: { color }, error_y, name: "forecast", hovertemplate: "%{y:.4~g}" },
  ];
}

async function startCurves(figure) {
  const [step, logSteps, smooths, adder] = figure.querySelectorAll(".reading input, .reading select");
  const rowOf = (curve) => curve.rows[0][0];
  const drawn = (curve) => (smooths.checked ? smoothed(curve) : curve);
  let compared = null; // The rows, once the reader has chosen any.
  let shown = [];

  function read() {
    const lines = shown.map((curve, n) => {
      const key = element("i");
      key.style.background = themed(n);
      const remove = element("button", ["×"], { title: "Remove", value: n });
      const [loss, smooth] = [curve, drawn(curve)].map((each) => lossAt(each, step.valueAsNumber)?.toPrecision(4) ?? "–");
      const aside = element("span", [smooth === loss ? "" : ` smoothed ${smooth}`], { className: "aside" });
      return element("tr", [[key, rowName(rowOf(curve))], [element("b", [loss]), aside], [remove]].map((cell) => element("td", cell)));
    });
    patchChildren(figure.querySelector("tbody"), lines);
  }

  function compare(rows) {
    compared = rows.slice(-MOST_COMPARED);
    draw();
  }

  const draw = keepDrawn(figure, (chart, place) => {
    const matching = chart.series.filter((curve) => isMatching(curve.rows[0]));
    const chosen = compared?.flatMap((row) => chart.series.filter((curve) => rowOf(curve) === row));
    shown = chosen ?? representatives(matching);
    const others = matching.filter((curve) => !shown.includes(curve));
    const grey = spread(others, MOST_IN_GREY);
    const joined = (axis) => grey.flatMap((curve) => [...drawn(curve)[axis], null]);
    const data = [
      { x: joined("x"), y: joined("y"), mode: "lines", hoverinfo: "skip", line: { color: themed("faint"), width: 1 } },
      ...shown.flatMap((curve, n) => [
        {
          x: curve.x, y: drawn(curve).y, mode: curve.x.length < 12 ? "lines+markers" : "lines", line: { color: themed(n), width: 1.8 },
          name: `row ${text("idx", rowOf(curve))}`, hovertemplate: "%{y:.4~g}",
        },
        ...forecastTrace(curve, drawn(curve).y.at(-1), chart, themed(n)),
      ]),
    ];
    if (grey.length < others.length) figure.querySelector("figcaption p").append(` ${grey.length} of the other ${others.length} are in grey.`);
    const options = others.map((curve) => element("option", [rowName(rowOf(curve))], { value: rowOf(curve) }));
    patchChildren(adder, [element("option", ["Add a curve…"]), ...options]);
    read();
    const scaled = { ...chart, x: { ...chart.x, log: logSteps.checked } };
    return plot(place, scaled, data, { showlegend: false, hovermode: "x unified" });
  }, (point) => {
    step.value = point.x;
    step.dispatchEvent(new Event("input"));
  });

  for (const change of ["filter", "group"]) view.addEventListener(change, () => (compared = null));
  view.addEventListener("pick", () => view.picked.length && compare(view.picked));
  view.addEventListener("data", ({ detail: moved }) => (compared &&= moved(compared)));
  figure.querySelector("tbody").onclick = ({ target }) => target.matches("button") && compare(shown.toSpliced(target.value, 1).map(rowOf));
  adder.onchange = () => {
    compare([...shown.map(rowOf), Number(adder.value)]);
    adder.selectedIndex = 0;
  };
  logSteps.onchange = smooths.onchange = draw;
  step.oninput = read;
  await draw();
}
