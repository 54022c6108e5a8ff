// From the charts of chart.py to Plotly's traces and layouts.

const dark = matchMedia("(prefers-color-scheme: dark)");
const touch = matchMedia("(pointer: coarse)");
const ONE_SPOT = 4; // Pixels. Dots whose middles are this near cannot be tapped apart.
const BUTTONS = [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"]];

/** Plotly reads tags and entities in any text. */
function escaped(words) {
  return words.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function themed(name) {
  if (name >= 8) return `hsl(${Math.round(name * 137.5) % 360}, 55%, ${name % 2 ? 36 : 64}%)`; // The theme has eight.
  const variable = typeof name === "number" ? `--group-${name}` : `--${name}`;
  const style = getComputedStyle(document.documentElement);
  return (style.getPropertyValue(variable) || style.getPropertyValue("--grey")).trim();
}

function shadeAt(share) {
  return `hsl(${Math.round(270 - 235 * share)}, 62%, ${dark.matches ? 62 : Math.round(40 + 10 * Math.abs(2 * share - 1))}%)`;
}

function colourOf(series, scale) {
  if (series.shade === undefined || !scale) return themed(series.colour);
  const shade = (amount) => shadeAt(Math.log(amount / scale.low) / Math.log(scale.high / scale.low));
  return Array.isArray(series.shade) ? series.shade.map(shade) : shade(series.shade);
}

function hoverText(rows, chart) {
  const said = rows.length > 1
    ? [meanOfSeeds(rows), `rows ${rows.map((row) => text("idx", row)).join(", ")}`]
    : [rowName(rows[0]), rowResult(rows[0], chart.column)];
  const lines = said.flatMap((each) => each.split(" · "));
  return lines.flatMap((line) => line.match(/.{1,36}(\s|$)|.{36}/g) ?? []).map(escaped).join("<br>");
}

function isMatching(rows) {
  return !view.matching || rows.some((row) => view.matching.has(row));
}

function traces(series, chart) {
  const { kind, x, y, high, rows } = series;
  const color = colourOf(series, chart.scale);
  const base = { x, y, name: escaped(series.label), showlegend: Boolean(series.label), hoverinfo: "skip", mode: "lines" };
  if (typeof series.colour === "number") base.legendgroup = String(series.colour); // Its key hides its lines with its dots.
  // After a tap the card says it all, and a label would cover the chart.
  const linked = (each) => (touch.matches
    ? { customdata: each, hoverinfo: "none" }
    : { customdata: each, hoverinfo: "text", hovertext: each.map((its) => (its ? hoverText(its, chart) : "")) });
  if (kind === "line" || kind === "dashes") {
    return [{ ...base, line: { color, width: 1.5, dash: kind === "line" ? "solid" : "dash" } }];
  }
  if (kind === "band") {
    const outline = { x: [...x, ...x.toReversed()], y: [...y, ...high.toReversed()] };
    return [{ ...base, ...outline, mode: "none", fill: "toself", fillcolor: themed("band") }];
  }
  if (kind === "bars") {
    // A bar has three points, so that it can be tapped in its middle too, and then a gap.
    const along = (points) => x.flatMap((_, n) => (isMatching(rows[n]) ? [...points(n), null] : []));
    const width = Math.min(12, Math.max(1, 190 / Math.abs(chart.y.limits[1] - chart.y.limits[0])));
    const ends = { x: along((n) => [x[n], (x[n] + high[n]) / 2, high[n]]), y: along((n) => [y[n], y[n], y[n]]) };
    return [{ ...base, ...ends, ...linked(along((n) => [rows[n], rows[n], rows[n]])), line: { color, width } }];
  }
  const isCrowded = chart.series.reduce((sum, each) => sum + each.rows.length, 0) > 300;
  const marker = {
    color,
    size: (isCrowded ? 6 : 9) + (kind === "diamonds" && rows.length ? 3 : 0),
    symbol: { dots: "circle", hollow: "circle-open", diamonds: "diamond" }[kind],
    line: kind === "hollow" ? { width: 1.4 } : { width: 0.6, color: themed("paper") },
    opacity: rows.length ? rows.map((its) => (isMatching(its) ? 0.95 : 0.12)) : 1,
  };
  return x.length ? [{ ...base, mode: "markers", marker, ...(rows.length && linked(rows)) }] : [];
}

/** An invisible dot that carries the colour bar. */
function scaleTrace({ axis, low, high }) {
  const [cmin, cmax] = [low, high].map(Math.log10);
  const spell = axis.spelling === "power" ? (amount) => scientific(amount, 2) : (amount) => tickLabel(amount, "amount");
  const ticks = [0, 0.5, 1].map((share) => 10 ** (cmin + share * (cmax - cmin)));
  const colorbar = {
    title: { text: axis.label, side: "right" }, thickness: 7, outlinewidth: 0, xpad: 2,
    tickvals: ticks.map(Math.log10), ticktext: ticks.map((amount) => spell(rounded(amount, 2))),
  };
  const colorscale = [0, 0.2, 0.4, 0.6, 0.8, 1].map((share) => [share, shadeAt(share)]);
  const marker = { color: [cmin], cmin, cmax, colorscale, colorbar, showscale: true };
  return { x: [null], y: [null], mode: "markers", marker, showlegend: false, hoverinfo: "skip" };
}

/** `zoom` is the range that the reader chose, times the unit of the axis. */
function axisLayout({ label, log, limits, names, unit }, zoom) {
  const named = Object.keys(names);
  return {
    title: { text: escaped(label.length > 34 ? `…${label.slice(-33)}` : label), standoff: 6 },
    type: log ? "log" : "linear",
    automargin: true,
    zeroline: false,
    gridcolor: themed("rule"),
    ...(limits && { range: limits.map((end) => (log ? Math.log10(end) : end)) }),
    ...(zoom && { range: zoom.map((end) => end / unit) }),
    uirevision: Math.random(), // Plotly would keep a zoom only for as long as `limits` stay the same.
    ...(named.length && { tickvals: named.map(Number), ticktext: Object.values(names).map(escaped), showgrid: false }),
  };
}

async function plot(place, chart, data, layout = {}) {
  // Named lanes and the lines of a long legend get room of their own.
  const legendLetters = chart.series.reduce((sum, { label }) => sum + (label ? label.length + 10 : 0), 0);
  const legendLines = Math.floor((LETTER * legendLetters) / place.clientWidth) + Boolean(chart.legend);
  place.style.minHeight = `${Math.max(310 + 22 * legendLines, 120 + 16 * Object.keys(chart.y.names).length)}px`;
  if (chart.name !== place.chart?.name || chart.x.log !== place.chart.x.log) place.zoom = {};
  place.chart = chart;
  await Plotly.react(place, data, {
    xaxis: axisLayout(chart.x, place.zoom.x),
    yaxis: axisLayout(chart.y, place.zoom.y),
    uirevision: chart.name, // The chosen tool, and the lines hidden by the legend, outlast a redrawing.
    // On a touch screen a drag scrolls the page, until one of the chart's buttons is pressed.
    dragmode: touch.matches ? false : "zoom",
    margin: { l: 8, r: 8, t: 28, b: 8 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: themed("soft") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    legend: {
      orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom", traceorder: "normal",
      title: { text: escaped(chart.legend), side: "top" },
    },
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: themed("paper"), bordercolor: themed("grey"), font: { color: themed("ink") } },
    modebar: { bgcolor: "transparent", color: themed("grey"), activecolor: themed("ink") },
    ...layout,
  }, {
    responsive: true, displayModeBar: true, displaylogo: false, showTips: false, modeBarButtons: BUTTONS,
    // Plotly takes any two quick touches for a double click, which would undo the zoom.
    doubleClick: touch.matches ? false : "reset+autosize",
  });
  await setTicks(place);
}

/** Notes what the reader did to the axes, and returns whether that was to reset them. */
function noteZoom(place, changes) {
  const isReset = Object.keys(changes).some((key) => /axis\.(autorange|range)$/.test(key));
  for (const side of ["x", "y"]) {
    const isMoved = Object.keys(changes).some((key) => key.startsWith(`${side}axis.range[`));
    if (isMoved) place.zoom[side] = place.layout[`${side}axis`].range.map((end) => end * place.chart[side].unit);
  }
  if (isReset) place.zoom = {};
  return isReset;
}

/** Returns a function that draws the figure. After a filter, only what is on screen is redrawn. */
function keepDrawn(figure, draw, onClick) {
  const [menu, place] = [figure.querySelector("figcaption select"), figure.querySelector(".plot")];
  const whenSeen = new IntersectionObserver((entries) => entries.some((each) => each.isIntersecting) && now());
  const inputs = () => IS_LIVE && JSON.stringify([DATA.charts[menu.value], [...(view.matching ?? [-1])]]);
  let timer, drawnInputs;
  async function now() {
    whenSeen.disconnect();
    if (figure.hidden || !figure.isConnected) return;
    const [chart, isFirst] = [DATA.charts[menu.value], !place.chart];
    drawnInputs = inputs();
    figure.querySelector("figcaption p").textContent = chart.caption;
    await draw(chart, place);
    if (!isFirst) return;
    place.on("plotly_click", ({ points: [point] }) => onClick(point, place));
    place.on("plotly_relayout", (changes) => {
      // Plotly resets the axes to what they were at first, and the chart may have grown since.
      if (noteZoom(place, changes)) setTimeout(now);
      else if (!Object.keys(changes).some((key) => key.endsWith("tickvals"))) setTicks(place);
    });
  }
  view.addEventListener("filter", () => {
    clearTimeout(timer);
    timer = setTimeout(() => whenSeen.observe(figure), 250);
  });
  view.addEventListener("data", () => setTimeout(() => inputs() === drawnInputs || now()));
  view.addEventListener("group", () => figure.matches("[data-group], .curves") && setTimeout(now));
  dark.addEventListener("change", now);
  menu.onchange = now;
  return now;
}

function startChart(figure) {
  const draw = (chart, place) => {
    const data = chart.series.flatMap((series) => traces(series, chart));
    return plot(place, chart, chart.scale ? [...data, scaleTrace(chart.scale)] : data);
  };
  return keepDrawn(figure, draw, (point, place) => pick(dotsUnder(point, place), place.chart.column))();
}

/** The rows of the dot that was tapped, and of every other that it covers, as outliers at a chart's edge do. */
function dotsUnder({ x, y, xaxis, yaxis, customdata }, place) {
  const isUnder = (trace, n) => Math.hypot(xaxis.d2p(trace.x[n]) - xaxis.d2p(x), yaxis.d2p(trace.y[n]) - yaxis.d2p(y)) <= ONE_SPOT;
  const shown = place.data.filter((trace) => trace.visible !== "legendonly");
  const dots = shown.flatMap((trace) => trace.customdata?.filter((rows, n) => rows && isUnder(trace, n)) ?? []);
  return [...new Map([customdata, ...dots].map((rows) => [String(rows), rows])).values()];
}
