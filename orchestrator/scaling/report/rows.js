// The rows: their cells, their names, and which of them the reader has chosen. A row is known by its place.

let NAMES = DATA.names;
let ALL_ROWS = DATA.columns.idx.map((_, row) => row);

/**
 * `matching` is null without a filter. The events `filter`, `pick` and `group` say that a field has changed.
 * On a live page, `data` says that DATA has, and its detail is a function from rows' old places to their new ones.
 */
const view = Object.assign(new EventTarget(), { matching: null, dots: [], picked: [], score: null, group: DATA.groups[0] });

function value(name, row) {
  const cell = DATA.columns[name]?.[row];
  return Array.isArray(cell) ? cell[0] : cell;
}

function text(name, row) {
  const cell = DATA.columns[name]?.[row] ?? "";
  return Array.isArray(cell) ? cell[1] : typeof cell === "number" && name !== "idx" ? spelt(cell) : String(cell);
}

function brief(name, row) {
  return typeof value(name, row) === "number" && value(name, row) >= 1e6 ? abbreviated(value(name, row)) : text(name, row);
}

function hasNumbers(name) {
  return ALL_ROWS.some((row) => typeof value(name, row) === "number");
}

function mean(numbers) {
  return numbers.reduce((sum, number) => sum + number) / numbers.length;
}

function labelled(names, row) {
  return names.filter((name) => text(name, row)).map((name) => (name === DATA.name ? text(name, row) : `${name} ${brief(name, row)}`));
}

function rowName(row) {
  return [`row ${text("idx", row)}`, ...labelled(DATA.keys, row)].join(" · ");
}

/** On a live page these words are a button that opens the row. */
function opener(row, words) {
  return IS_LIVE ? element("button", [words], { className: "open", value: text("idx", row) }) : words;
}

/** The row's `score` if a chart shows one, its loss, its place in a tree, and what the fit made of it. */
function rowResult(row, score) {
  const [miss, use] = ["residual %", "in the fit"].map((name) => text(name, row));
  const [parent, isTrunk] = [DATA.parents[row], DATA.trunks.includes(row)];
  const from = parent && [`row ${text("idx", parent.row)}`, text(DATA.name, parent.row)].filter(Boolean).join(", ");
  return [
    score && score !== DATA.loss && `${score} ${text(score, row)}`,
    typeof DATA.results[row] === "number" ? `${DATA.loss} ${spelt(DATA.results[row])}` : labelled([DATA.loss], row)[0],
    isTrunk && "a trunk, not cooled down",
    parent && `a branch of ${from}${parent.step ? `, from step ${spelt(parent.step)}` : ""}`,
    miss && `residual ${miss}%`,
    use.includes(":") && !isTrunk && `left out (${use})`,
  ].filter(Boolean).join(" · ");
}

/** What a dot of several seeds stands for, and the settings that they share. */
function meanOfSeeds(rows) {
  const shared = DATA.settings.filter((name) => rows.every((row) => text(name, row) === text(name, rows[0])));
  const loss = spelt(mean(rows.map((row) => DATA.results[row])));
  return [`Mean of ${rows.length} seeds: ${DATA.loss} ${loss}`, ...labelled(shared, rows[0])].join(" · ");
}

/** Each of the `dots` is a row, or the seeds of a mean. The table then shows just these, whatever the filter says. */
function pick(dots, score) {
  showPicked(dots, score);
  document.querySelector("#picked ul").scrollTop = 0;
  view.dispatchEvent(new Event("pick"));
}

function showPicked(dots, score) {
  Object.assign(view, { dots, score, picked: [...new Set(dots.flat())] });
  const line = (row) => element("div", [element("b", [opener(row, rowName(row))]), element("div", [rowResult(row, score)])]);
  const item = (rows) => (rows.length > 1
    ? element("li", [element("b", [meanOfSeeds(rows)]), ...rows.map(line)], { className: "seeds" })
    : element("li", rows.map(line)));
  const card = document.getElementById("picked");
  card.hidden = !dots.length;
  patchChildren(card.querySelector("ul"), dots.map(item));
  card.querySelector("span").textContent = view.picked.length > 1 ? `${view.picked.length} rows` : "";
}

function startCard() {
  document.querySelector("#picked a").onclick = (event) => {
    event.preventDefault(); // Back should leave the page, so this adds no entry to the history.
    document.getElementById("rows").scrollIntoView();
  };
  for (const button of document.querySelectorAll("#picked button, #rows .all")) button.onclick = () => pick([]);
  onEvent("click", "[data-rows]", (button) => pick([button.dataset.rows.split(" ").map(Number)]));
}

/** Whatever has `data-group` is shown only with its group. There may be several menus, which move together. */
function showGroup(name, root = document) {
  view.group = DATA.groups.find((group) => group.name === name) ?? DATA.groups[0];
  for (const menu of root.querySelectorAll("select[name=group]")) menu.value = view.group.name;
  for (const part of root.querySelectorAll("[data-group]")) part.hidden = part.dataset.group !== view.group.name;
}

function startGroups() {
  onEvent("change", "select[name=group]", (menu) => {
    // What lies above the menu may change its height, and the menu should stay under the finger.
    const top = menu.getBoundingClientRect().top;
    showGroup(menu.value);
    pick([]);
    view.dispatchEvent(new Event("group"));
    scrollBy(0, menu.getBoundingClientRect().top - top);
  });
  showGroup(document.querySelector("select[name=group]")?.value);
}
