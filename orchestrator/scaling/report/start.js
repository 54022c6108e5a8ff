// The table and the budget work at once. The charts follow, when Plotly has been unpacked.

function unpacked(id) {
  const binary = atob(document.getElementById(id).textContent);
  const bytes = new Uint8Array(binary.length).map((_, n) => binary.charCodeAt(n));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")));
}

/**
 * After Back or a reload, a browser refills the fields when the answers have been worked out, and does not say so.
 * So the fields turn that off with `autocomplete`, and the page refills them itself before it reads any.
 */
function keepFields() {
  const fields = [...document.querySelectorAll("input[name], select[name]")];
  const key = (field) => (field.type === "checkbox" ? "checked" : "value");
  const kept = { ...history.state };
  for (const field of fields.filter((each) => Object.hasOwn(kept, each.name))) {
    const isOffered = !field.options || [...field.options].some((option) => option.value === kept[field.name]);
    if (isOffered) field[key(field)] = kept[field.name];
  }
  const keep = (field) => {
    kept[field.name] = field[key(field)];
    history.replaceState(kept, "");
  };
  onEvent("input", "input[name], select[name]", keep);
  onEvent("change", "#budget [type=range]", () => keep(document.querySelector("[name=budget]")));
}

const startedFigures = new WeakSet();

async function startNewFigures() {
  for (const figure of document.querySelectorAll("figure")) {
    if (startedFigures.has(figure)) continue;
    startedFigures.add(figure);
    await (figure.matches(".curves") ? startCurves(figure) : startChart(figure));
    await new Promise(setTimeout); // Between two charts, the page answers its reader.
  }
}

keepFields();
startCard();
startGroups();
startTable();
startBudget();
DATA.charts = await unpacked("drawings").json();
if (IS_LIVE || document.querySelector("figure")) document.head.append(element("script", [await unpacked("plotly").text()]));
await startNewFigures();
document.body.classList.add("drawn");
