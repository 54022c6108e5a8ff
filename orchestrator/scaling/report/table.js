// The table of rows, and the fields that choose its rows and its columns.

const PAGE = 100; // Rows that the table shows until it is asked for more.

/** `named` has the columns that the filter compares. */
const table = { order: ALL_ROWS, shown: PAGE, sortedBy: null, direction: 1, named: [] };

/** They stay in view as the table scrolls. */
function pinnedColumns() {
  return ["idx", DATA.name].filter((name) => NAMES.includes(name));
}

function matchRows() {
  const query = document.querySelector("#filter input").value;
  const status = document.querySelector("#filter [role=status]");
  try {
    const { test, columns, hints } = parseFilter(query);
    view.matching = test && new Set(ALL_ROWS.filter(test));
    table.named = columns;
    status.textContent = test ? [`${view.matching.size} of ${ALL_ROWS.length} rows.`, ...hints.slice(0, 2)].join(" ") : "";
    status.classList.remove("fault");
  } catch (error) {
    if (!(error instanceof NotUnderstood)) throw error;
    const isUnfinished = error instanceof Unfinished;
    view.matching = isUnfinished ? null : new Set();
    status.textContent = isUnfinished ? `${error.message} All rows are shown.` : error.message;
    status.classList.toggle("fault", !isUnfinished);
  }
}

function filter() {
  matchRows();
  table.shown = PAGE;
  pick([]);
  view.dispatchEvent(new Event("filter"));
}

/** Those with one of the typed words in their names. A column that the reader has asked about always has a place. */
function wantedColumns() {
  const words = document.querySelector("#rows input").value.toLowerCase().split(/[\s,]+/).filter(Boolean);
  const found = NAMES.filter((name) => !words.length || words.some((word) => name.includes(word)));
  const first = found.slice(0, DATA.mostColumns);
  const asked = table.named.filter((name) => !first.includes(name));
  return [...new Set([...pinnedColumns(), view.score, ...asked, ...first])].filter((name) => NAMES.includes(name));
}

function showRows() {
  const wanted = view.picked.length ? new Set(view.picked) : view.matching;
  const [rows, names] = [table.order.filter((row) => wanted?.has(row) ?? true), wantedColumns()];
  const pinned = pinnedColumns();
  const classOf = (name, isNumber) => [isNumber && "number", ["idx", "name"][pinned.indexOf(name)]].filter(Boolean).join(" ");
  const header = (name) => element("th", [element("button", [name])], {
    className: classOf(name, hasNumbers(name)),
    ...(name === table.sortedBy && { ariaSort: table.direction > 0 ? "ascending" : "descending" }),
  });
  const cell = (name, row) => element("td", [name === "idx" ? opener(row, text(name, row)) : text(name, row)], {
    className: classOf(name, typeof value(name, row) === "number"),
    title: value(name, row) ?? "",
  });
  const lines = rows.slice(0, table.shown).map((row) => element("tr", names.map((name) => cell(name, row))));
  const box = document.getElementById("rows");
  const longest = ALL_ROWS.reduce((most, row) => Math.max(most, text("idx", row).length), 4);
  box.querySelector(".scroll").style.setProperty("--idx-digits", longest);
  patchChildren(box.querySelector("thead tr"), names.map(header));
  patchChildren(box.querySelector("tbody"), lines);
  box.querySelector("[role=status]").textContent = names.length < NAMES.length ? `${names.length} of ${spelt(NAMES.length)} columns` : "";
  box.querySelector(".all").hidden = !view.picked.length;
  const more = box.querySelector(".more");
  more.hidden = rows.length <= table.shown;
  more.textContent = `Show more (${lines.length} of ${rows.length} are shown)`;
}

/** Numbers come before words, and empty cells come last whichever way the column is sorted. */
function sortRows() {
  const name = table.sortedBy;
  const words = new Intl.Collator(undefined, { numeric: true });
  const rank = (cell) => (typeof cell === "number" ? 0 : cell ? 1 : 2);
  table.order = !NAMES.includes(name) ? ALL_ROWS : ALL_ROWS.toSorted((one, other) => {
    const [a, b] = [value(name, one), value(name, other)];
    return rank(a) - rank(b) || table.direction * (rank(a) ? words.compare(a, b) : a - b);
  });
}

function startTable() {
  const box = document.getElementById("rows");
  box.querySelector(".more").onclick = () => {
    table.shown *= 4;
    showRows();
  };
  onEvent("click", "#rows th", ({ textContent: name }) => {
    Object.assign(table, { sortedBy: name, direction: name === table.sortedBy ? -table.direction : 1 });
    sortRows();
    showRows();
  });
  box.querySelector("input").oninput = showRows;
  view.addEventListener("pick", showRows);
  view.addEventListener("data", ({ detail: moved }) => {
    matchRows();
    sortRows();
    showPicked(view.dots.map(moved).filter((rows) => rows.length), view.score);
    showRows();
  });
  document.querySelector("#filter input").oninput = filter;
  filter();
}
