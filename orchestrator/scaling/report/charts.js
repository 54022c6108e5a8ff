// From the charts of chart.py to Plotly's traces and layouts.

const dark = matchMedia("(prefers-color-scheme: dark)");
const BUTTONS = [["zoom2d", "pan2d", "zoomIn2d", "zoomOut2d", "resetScale2d"]];

/** Plotly reads tags and entities in any text. */
function escaped(words) {
  return words.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function themed(name) {
  const variable = typeof name === "number" ? `--group-${name % 8}` : `--${name}`;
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

function hoverText(rows) {
  const lines = rows.length > 1
    ? [`The mean of rows ${rows.map((row) => text("idx", row)).join(", ")}`, ...rowName(rows[0]).split(" · ").slice(1)]
    : [...rowName(rows[0]).split(" · "), ...rowResult(rows[0]).split(" · ")];
  return lines.flatMap((line) => line.match(/.{1,36}(\s|$)|.{36}/g) ?? []).map(escaped).join("<br>");
}

function isMatching(rows) {
  return !view.matching || rows.some((row) => view.matching.has(row));
}

function traces(series, chart) {
  const { kind, x, y, high, rows } = series;
  const color = colourOf(series, chart.scale);
  const base = { x, y, name: escaped(series.label), showlegend: Boolean(series.label), hoverinfo: "skip", mode: "lines" };
  const linked = (each) => ({ customdata: each, hoverinfo: "text", hovertext: each.map((its) => (its ? hoverText(its) : "")) });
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
  const marker = {
    color,
    size: x.length > 300 ? 6 : 9,
    symbol: { dots: "circle", hollow: "circle-open", diamonds: "diamond" }[kind],
    line: kind === "hollow" ? { width: 1.4 } : { width: 0.6, color: themed("paper") },
    opacity: rows.length ? rows.map((its) => (isMatching(its) ? 0.95 : 0.12)) : 1,
  };
  return x.length ? [{ ...base, mode: "markers", marker, ...(rows.length && linked(rows)) }] : [];
}

/** An invisible dot that carries the colour bar. */
function scaleTrace({ axis, low, high }) {
  const [cmin, cmax] = [low, high].map(Math.log10);
  const spell = axis.spelling === "power" ? (amount) => scientific(amount, 1) : abbreviated;
  const ticks = [0.03, 0.5, 0.97].map((share) => 10 ** (cmin + share * (cmax - cmin)));
  const colorbar = {
    title: { text: axis.label, side: "right" }, thickness: 7, outlinewidth: 0, xpad: 2,
    tickvals: ticks.map(Math.log10), ticktext: ticks.map((amount) => spell(rounded(amount, 2))),
  };
  const colorscale = [0, 0.2, 0.4, 0.6, 0.8, 1].map((share) => [share, shadeAt(share)]);
  const marker = { color: [cmin], cmin, cmax, colorscale, colorbar, showscale: true };
  return { x: [null], y: [null], mode: "markers", marker, showlegend: false, hoverinfo: "skip" };
}

function axisLayout({ label, log, spelling, limits, names }, isAcross) {
  const named = Object.keys(names);
  return {
    title: { text: escaped(label), standoff: 6 },
    type: log ? "log" : "linear",
    exponentformat: { plain: "none", amount: "B", power: "e" }[spelling],
    minorloglabels: "complete",
    nticks: log && isAcross ? 4 : 6, // With more, the labels of a log axis run into each other.
    automargin: true,
    zeroline: false,
    gridcolor: themed("rule"),
    ...(limits && { range: limits.map((end) => (log ? Math.log10(end) : end)) }),
    ...(named.length && { tickvals: named.map(Number), ticktext: Object.values(names).map(escaped), showgrid: false }),
  };
}

function plot(place, chart, data, layout = {}) {
  return Plotly.react(place, data, {
    xaxis: axisLayout(chart.x, true),
    yaxis: axisLayout(chart.y),
    uirevision: chart.name + chart.x.log, // A zoom outlasts a change of the filter.
    // On a touch screen a drag scrolls the page, until one of the chart's buttons is pressed.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    margin: { l: 8, r: 8, t: 28, b: 8 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: themed("soft") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    legend: { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom" },
    hovermode: "closest",
    hoverlabel: { align: "left", bgcolor: themed("paper"), bordercolor: themed("grey"), font: { color: themed("ink") } },
    modebar: { bgcolor: "transparent", color: themed("grey"), activecolor: themed("ink") },
    ...layout,
  }, { responsive: true, displayModeBar: true, displaylogo: false, showTips: false, modeBarButtons: BUTTONS });
}

/** Returns a function that draws the figure. After a filter, only what is on screen is redrawn. */
function keepDrawn(figure, draw) {
  const menu = figure.querySelector("figcaption select");
  const whenSeen = new IntersectionObserver((entries) => entries.some((each) => each.isIntersecting) && now());
  let timer;
  function now() {
    whenSeen.disconnect();
    const chart = DATA.charts[menu.value];
    figure.querySelector("figcaption p").textContent = chart.caption;
    return draw(chart, figure.querySelector(".plot"));
  }
  view.addEventListener("filter", () => {
    clearTimeout(timer);
    timer = setTimeout(() => whenSeen.observe(figure), 250);
  });
  dark.addEventListener("change", now);
  menu.onchange = now;
  return now;
}

async function startChart(figure) {
  const draw = keepDrawn(figure, (chart, place) => {
    const data = chart.series.flatMap((series) => traces(series, chart));
    return plot(place, chart, chart.scale ? [...data, scaleTrace(chart.scale)] : data);
  });
  (await draw()).on("plotly_click", ({ points: [point] }) => pick(rowsUnder(point, figure)));
}

/** Runs of one size and length lie on the same spot in some charts, and all of them are meant. */
function rowsUnder(point, figure) {
  const dots = figure.querySelector(".plot").data.filter((trace) => trace.customdata);
  const here = dots.flatMap((trace) => trace.customdata.filter((_, n) => trace.x[n] === point.x && trace.y[n] === point.y));
  return [...new Set([...point.customdata, ...here.flat()])];
}
