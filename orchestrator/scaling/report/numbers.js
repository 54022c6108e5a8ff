// Numbers as people type and read them, and the helpers that every other script uses.

const DATA = JSON.parse(document.getElementById("data").textContent);
const IS_LIVE = Boolean(document.getElementById("connection"));
const UNITS = { T: 1e12, B: 1e9, M: 1e6, k: 1e3 };
const GROUPED = new Intl.NumberFormat("en", { maximumFractionDigits: 9 }); // Made once, since that is slow.

/** An element. Its children are nodes or plain text, so a user's text is never markup. */
function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** It also hears the elements that a live page gets later. */
function onEvent(type, selector, handle) {
  document.addEventListener(type, ({ target }) => {
    const found = target.closest(selector);
    if (found) handle(found);
  });
}

/** 3e18, 589,824 or 1.3B as a number. Anything else is NaN. */
function parseNumber(text) {
  const [, digits, unit] = /^([-+]?[\d.]+(?:e[-+]?\d+)?)([tbmk]?)$/i.exec(text.replace(/,(?=\d{3}\b)/g, "")) ?? [];
  return Number(digits) * (UNITS[unit?.toUpperCase()] ?? UNITS[unit?.toLowerCase()] ?? 1);
}

function rounded(number, digits) {
  return Number(number.toPrecision(digits));
}

function scientific(number, digits = 3) {
  return rounded(number, digits).toExponential().replace("e+", "e");
}

function abbreviated(number, digits = 3) {
  const short = rounded(number, digits);
  const [suffix, unit] = Object.entries(UNITS).find(([, size]) => short >= size) ?? ["", 1];
  return short >= 1e15 ? scientific(short, 2) : rounded(short / unit, digits) + suffix;
}

function spelt(number) {
  const size = Math.abs(number);
  if (size >= 1e15 || (size && size < 1e-4)) return scientific(number);
  return GROUPED.format(size >= 1e4 ? Math.round(number) : rounded(number, 5));
}
