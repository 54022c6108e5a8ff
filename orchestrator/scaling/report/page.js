const body = document.querySelector("#rows tbody");
const headers = [...document.querySelectorAll("#rows th")];
const words = new Intl.Collator(undefined, { numeric: true });

// Numbers come before words, and empty cells come last whichever way the column is sorted.
function compare(a, b, direction) {
  const rank = (cell) => ("number" in cell.dataset ? 0 : cell.textContent ? 1 : 2);
  if (rank(a) !== rank(b)) return rank(a) - rank(b);
  if (rank(a) === 0) return direction * (a.dataset.number - b.dataset.number);
  return direction * words.compare(a.textContent, b.textContent);
}

headers.forEach((header, column) => {
  header.addEventListener("click", () => {
    const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
    const rows = [...body.rows];
    body.append(...rows.sort((a, b) => compare(a.cells[column], b.cells[column], direction)));
  });
});

document.querySelector("#rows input").addEventListener("input", (event) => {
  const wanted = event.target.value.toLowerCase().split(/\s+/);
  for (const row of body.rows) {
    const text = [...row.cells].map((cell) => cell.textContent.toLowerCase()).join(" ");
    row.hidden = !wanted.every((word) => text.includes(word));
  }
});

// Each dot, curve and bar links to its row, and shows that row's first cells under the pointer.
for (const link of document.querySelectorAll("figure a")) {
  const row = document.getElementById(link.href.baseVal.slice(1));
  if (!row) continue;
  const title = document.createElementNS(link.namespaceURI, "title");
  title.textContent = [...row.cells]
    .slice(0, 8)
    .filter((cell) => cell.textContent)
    .map((cell) => `${headers[cell.cellIndex].textContent}: ${cell.textContent}`)
    .join("\n");
  link.removeAttribute("target");
  link.setAttribute("tabindex", "-1");
  link.prepend(title);
}
