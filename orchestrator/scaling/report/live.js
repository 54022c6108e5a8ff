// A live page: it asks its server for news, and patches itself with them.

const ASK_EVERY = 1000; // Milliseconds. The server decides how often it looks at the sweep.
const PATIENCE = 30_000; // Milliseconds without an answer, after which the page says that it is behind.
const [connection, dialog] = [document.getElementById("connection"), document.getElementById("row")];
const live = { version: connection.dataset.version, openRow: null, isPressed: false };

/** The text of the answer, which is empty if there is no news. */
async function ask(path, parameters) {
  const token = new URLSearchParams(location.search).get("token");
  const response = await fetch(`${path}?${new URLSearchParams({ token, ...parameters })}`).catch(() => {
    throw new Error("sweep report --live does not answer. If it has ended, run it again and open its new address.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response.text();
}

/** Times are given in the reader's zone, and rows are named as on the rest of the page. */
function fillIn(root) {
  for (const name of root.querySelectorAll("[data-keys-of]")) {
    name.textContent = labelled(DATA.keys, DATA.columns.idx.indexOf(Number(name.dataset.keysOf))).join(" · ");
  }
  for (const time of root.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    const isToday = moment.toDateString() === new Date().toDateString();
    const parts = isToday ? { second: "2-digit" } : { month: "short", day: "numeric" };
    time.textContent = moment.toLocaleString(undefined, { ...parts, hour: "2-digit", minute: "2-digit", hourCycle: "h23" });
  }
}

/** The server has escaped every text of the user's. */
function parsed(html) {
  const { content } = element("template", [], { innerHTML: html });
  fillIn(content);
  return content;
}

function takeUpdate({ version, html, data, charts }) {
  const oldIndexes = DATA.columns.idx;
  const places = new Map(data.columns.idx.map((idx, row) => [idx, row]));
  const moved = (rows) => rows.map((row) => places.get(oldIndexes[row])).filter((row) => row !== undefined);
  Object.assign(DATA, data, { charts });
  [NAMES, ALL_ROWS] = [DATA.names, [...places.values()]];
  const content = parsed(html);
  showGroup(view.group.name, content);
  patchChildren(document.querySelector("main"), content.childNodes);
  showGroup(view.group.name);
  view.dispatchEvent(new CustomEvent("data", { detail: moved }));
  live.version = version;
}

async function showOpenRow() {
  const idx = live.openRow;
  const html = await ask("row", { idx });
  if (idx === live.openRow && !live.isPressed) patchChildren(dialog.querySelector("div"), parsed(html).childNodes);
}

function say(words, isFault) {
  connection.classList.toggle("fault", isFault);
  if (connection.textContent !== words) connection.textContent = words;
}

async function refresh() {
  const timer = setTimeout(() => say("This page is behind: its server is slow to answer.", true), PATIENCE);
  try {
    const update = await ask("update", { seen: live.version });
    // A redrawing would break off a drag. The same update is asked for again.
    if (update && !live.isPressed) takeUpdate(JSON.parse(update));
    await startNewFigures();
    if (dialog.open) await showOpenRow();
    say("Live", false);
  } catch (error) {
    say(`This page is behind: ${error.message}`, true);
  } finally {
    clearTimeout(timer);
  }
}

function openRow(button) {
  live.openRow = button.value;
  dialog.querySelector("div").replaceChildren(element("h2", [`Row ${button.value}`]));
  dialog.showModal();
  showOpenRow().catch((error) => dialog.querySelector("div").append(element("p", [error.message])));
}

onEvent("click", ".open, tr:has(.open)", (found) => {
  if (found.matches(".open")) openRow(found);
  else if (getSelection().isCollapsed) openRow(found.querySelector(".open"));
});
dialog.onclick = ({ target }) => target.matches("dialog, .close") && dialog.close();
for (const type of ["pointerdown", "pointermove", "pointerup", "pointercancel"]) {
  addEventListener(type, (event) => (live.isPressed = event.buttons === 1 && !event.target.closest?.("select")), true);
}
fillIn(document);
for (;;) {
  if (!document.hidden) await refresh(); // A tab that nobody sees costs the cluster nothing.
  await new Promise((wake) => setTimeout(wake, ASK_EVERY));
}
