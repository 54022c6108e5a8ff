// The table and the budget work at once. The charts follow, when Plotly has been unpacked.

function unpacked(id) {
  const bytes = Uint8Array.from(atob(document.getElementById(id).textContent), (byte) => byte.charCodeAt(0));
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
