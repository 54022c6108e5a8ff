// Round ticks whose labels do not touch. Plotly's own overprint on a narrow logarithmic axis.

const LETTER = 7.6; // Pixels across a digit of a label,
const GAP = { x: 14, y: 26 }; // and between two labels side by side, or the middles of two that are stacked.

function tickLabel(number, spelling) {
  const size = Math.abs(number);
  if (spelling === "power" || (size && size < 1e-3) || size >= 1e15) return size ? scientific(number, 6) : "0";
  return spelling === "amount" || size >= 1e6 ? abbreviated(number, 6) : String(rounded(number, 9));
}

function wholeNumbers(from, to) {
  return Array.from({ length: Math.max(0, Math.floor(to) - Math.ceil(from) + 1) }, (_, n) => Math.ceil(from) + n);
}

/** Sets of round numbers between the two ends, from the finest to the coarsest. */
function tickChoices(low, high, isLog) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / 10));
  const even = [1, 2, 5, 10, 20, 50, 100].map((times) => times * unit).map((step) => wholeNumbers(low / step, high / step).map((n) => n * step));
  if (!isLog || high < 5 * low) return even;
  const powers = wholeNumbers(Math.log10(low) - 1, Math.log10(high));
  const each = (leads, every = 1) => powers.filter((power) => power % every === 0).flatMap((power) => leads.map((lead) => lead * 10 ** power));
  const spaced = [each([1, 2, 3, 5]), each([1, 2, 5]), each([1, 3]), ...[1, 2, 3, 5, 10, 50].map((every) => each([1], every))];
  return spaced.map((ticks) => ticks.filter((tick) => tick >= low * 0.999999 && tick <= high * 1.000001));
}

/** `side` is x or y, and `range` is as Plotly gives it: in powers of ten on a logarithmic axis. */
function ticksFor({ log, spelling }, side, range, pixels) {
  const [from, to] = [Math.min(...range), Math.max(...range)];
  const style = log && from < -3 ? "power" : spelling; // So that 5e-4 is followed by 1e-3.
  const place = (tick) => ((log ? Math.log10(tick) : tick) * pixels) / (to - from);
  const half = (tick) => (side === "x" ? (LETTER * tickLabel(tick, style).length) / 2 : 0);
  const fit = (ticks) => ticks.length <= 10 && ticks.slice(1).every((tick, n) => place(tick) - place(ticks[n]) >= half(tick) + half(ticks[n]) + GAP[side]);
  const tickvals = tickChoices(...[from, to].map((end) => (log ? 10 ** end : end)), log).find(fit) ?? [];
  return { tickvals, ticktext: tickvals.map((tick) => tickLabel(tick, style)) };
}

/** Call it when the chart is drawn, and again when its range or its size has changed. */
function setTicks(place) {
  const area = place.querySelector(".nsewdrag")?.getBoundingClientRect();
  if (!area?.width) return;
  const update = {};
  for (const [side, pixels] of [["x", area.width], ["y", area.height]]) {
    if (Object.keys(place.chart[side].names).length) continue;
    const { tickvals, ticktext } = ticksFor(place.chart[side], side, place.layout[`${side}axis`].range, pixels);
    if (String(ticktext) !== String(place.layout[`${side}axis`].ticktext)) {
      Object.assign(update, { [`${side}axis.tickvals`]: tickvals, [`${side}axis.ticktext`]: ticktext });
    }
  }
  return Object.keys(update).length && Plotly.relayout(place, update);
}
