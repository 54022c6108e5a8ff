// The table, the filter and the rows that were picked in a chart. A row is known by its place.

const NAMES = [...document.querySelectorAll("#rows th")].map((header) => header.textContent);
const ALL_ROWS = DATA.columns.idx.map((_, row) => row);
const PAGE = 100; // Rows that the table shows until it is asked for more.

/** `matching` is null without a filter. Each change of it or of `picked` fires an event here. */
const view = Object.assign(new EventTarget(), { matching: null, picked: [], order: ALL_ROWS, shown: PAGE });

function value(name, row) {
  const cell = DATA.columns[name][row];
  return Array.isArray(cell) ? cell[0] : cell;
}

function text(name, row) {
  const cell = DATA.columns[name]?.[row] ?? "";
  return Array.isArray(cell) ? cell[1] : typeof cell === "number" && name !== "idx" ? spelt(cell) : String(cell);
}

function rowName(row) {
  const keys = DATA.keys.filter((name) => text(name, row));
  const brief = (name) => (value(name, row) >= 1e6 ? abbreviated(Number(value(name, row))) : text(name, row));
  const cells = keys.map((name) => (name === "name" ? text(name, row) : `${name} ${brief(name)}`));
  return [`row ${text("idx", row)}`, ...cells].join(" · ");
}

/** A row's result, and what the fit made of it. */
function rowResult(row) {
  const [loss, miss, use] = [DATA.loss, "residual %", "in the fit"].map((name) => text(name, row));
  const parts = [loss && `${DATA.loss} ${loss}`, miss && `residual ${miss}%`];
  return [...parts, use && use !== "used" && `left out (${use})`].filter(Boolean).join(" · ");
}

const TERM = /([\p{L}_][\p{L}\d_./-]*)\s*(<=|>=|!=|==?|<|>)\s*("[^"]*"|'[^']*'|\S*)|"[^"]*"|\S+/gu;
const ALIASES = { residual: "residual %", fit: "in the fit", forecast: "final loss" };
const lowerCaseLines = [];

/** Words and conditions must all hold, and `or` parts alternatives. Throws on an unknown column. */
function parseFilter(query) {
  const alternatives = [[]];
  for (const [term, name, operator, operand] of query.toLowerCase().matchAll(TERM)) {
    const wanted = (operand ?? term).replace(/^(["'])(.*)\1$/, "$2");
    if (term === "or") alternatives.push([]);
    else if (!name && term !== "and") alternatives.at(-1).push(anywhere(wanted));
    else if (operand) alternatives.at(-1).push(condition(name, operator, wanted));
  }
  const given = alternatives.filter((tests) => tests.length);
  return given.length ? (row) => given.some((tests) => tests.every((test) => test(row))) : null;
}

function isSame(one, other) {
  return typeof one === "number" && Math.abs(one - other) <= 1e-9 * Math.abs(other);
}

/** A number matches a cell of that value, or one that is shown so. A word matches within any text. */
function anywhere(wanted) {
  const number = parseNumber(wanted);
  if (!Number.isNaN(number)) {
    return (row) => NAMES.some((name) => isSame(value(name, row), number) || isShownAs(name, row, number, wanted));
  }
  return (row) => (lowerCaseLines[row] ??= NAMES.map((name) => text(name, row)).join("\n").toLowerCase()).includes(wanted);
}

function isShownAs(name, row, number, wanted) {
  const cell = value(name, row);
  if (typeof cell === "string") return cell.toLowerCase().split(/[^\w.]+/).includes(wanted);
  return cell !== null && Math.abs(cell - number) < 0.01 * Math.abs(number) && parseNumber(text(name, row)) === number;
}

function condition(typed, operator, wanted) {
  const name = [typed.replace(/[./-]/g, "_"), ALIASES[typed]].find((each) => NAMES.includes(each));
  if (!name) throw new Error(`There is no column ${typed}.`);
  const number = parseNumber(wanted);
  const equals = (row) => isSame(value(name, row), number) || text(name, row).toLowerCase() === wanted;
  if (operator[0] === "=") return equals;
  if (operator === "!=") return (row) => !equals(row);
  if (Number.isNaN(number)) throw new Error(`${operator} needs a number.`);
  const sign = operator[0] === "<" ? -1 : 1;
  return (row) => typeof value(name, row) === "number" && (isSame(value(name, row), number) ? operator.length > 1 : sign * (value(name, row) - number) > 0);
}

function filter(query) {
  const status = document.querySelector("#filter [role=status]");
  try {
    const test = parseFilter(query);
    view.matching = test && new Set(ALL_ROWS.filter(test));
    status.textContent = test ? `${view.matching.size} of ${ALL_ROWS.length} rows` : "";
  } catch (error) {
    view.matching = new Set();
    status.textContent = error.message;
  }
  view.shown = PAGE;
  pick([]);
  view.dispatchEvent(new Event("filter"));
}

/** The table then shows just these rows, whatever the filter says. */
function pick(rows) {
  view.picked = rows;
  const card = document.getElementById("picked");
  const lines = rows.map((row) => element("li", [element("b", [rowName(row)]), element("div", [rowResult(row)])]));
  card.hidden = !rows.length;
  card.querySelector("ul").replaceChildren(...lines);
  showRows();
  view.dispatchEvent(new Event("pick"));
}

function showRows() {
  const wanted = view.picked.length ? new Set(view.picked) : view.matching;
  const rows = view.order.filter((row) => wanted?.has(row) ?? true);
  const cell = (name, row) => element("td", [text(name, row)], {
    className: typeof value(name, row) === "number" ? "number" : "",
    title: value(name, row) ?? "",
  });
  const lines = rows.slice(0, view.shown).map((row) => element("tr", NAMES.map((name) => cell(name, row))));
  document.querySelector("#rows tbody").replaceChildren(...lines);
  const more = document.querySelector("#rows .more");
  more.hidden = rows.length <= view.shown;
  more.textContent = `Show more (${lines.length} of ${rows.length} are shown)`;
}

/** Numbers come before words, and empty cells come last whichever way the column is sorted. */
function sortBy(name, direction) {
  const words = new Intl.Collator(undefined, { numeric: true });
  const rank = (cell) => (typeof cell === "number" ? 0 : cell ? 1 : 2);
  view.order = ALL_ROWS.toSorted((one, other) => {
    const [a, b] = [value(name, one), value(name, other)];
    return rank(a) - rank(b) || direction * (rank(a) ? words.compare(a, b) : a - b);
  });
  showRows();
}

function startTable() {
  const headers = [...document.querySelectorAll("#rows th")];
  for (const [place, header] of headers.entries()) {
    header.classList.toggle("number", ALL_ROWS.some((row) => typeof value(NAMES[place], row) === "number"));
    header.onclick = () => {
      const falls = header.getAttribute("aria-sort") === "ascending";
      for (const each of headers) each.removeAttribute("aria-sort");
      header.setAttribute("aria-sort", falls ? "descending" : "ascending");
      sortBy(NAMES[place], falls ? -1 : 1);
    };
  }
  document.querySelector("#rows .more").onclick = () => {
    view.shown *= 4;
    showRows();
  };
  document.querySelector("#filter input").oninput = (event) => filter(event.target.value);
  document.querySelector("#picked button").onclick = () => pick([]);
  document.getElementById("best")?.addEventListener("click", (event) => pick([Number(event.currentTarget.dataset.row)]));
  showRows();
}
