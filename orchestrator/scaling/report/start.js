// The table and the budget work at once. The charts follow, when Plotly has been unpacked.

function unpacked(id) {
  const binary = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(binary.length).map((_, n) => binary.charCodeAt(n));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

startTable();
for (const box of document.querySelectorAll("#budget")) startBudget(box);
const figures = document.querySelectorAll("figure");
DATA.charts = await unpacked("drawings").json();
if (figures.length) document.head.append(element("script", [await unpacked("plotly").text()]));
for (const figure of figures) {
  await (figure.matches(".curves") ? startCurves(figure) : startChart(figure));
  await new Promise(setTimeout); // Between two charts, the page answers its reader.
}
document.body.classList.add("drawn");
