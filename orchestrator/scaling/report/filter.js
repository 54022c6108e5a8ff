// From the text of a filter to a test of rows, or to a sentence that says what was not understood.

const ALIASES = { residual: "residual %", fit: "in the fit", forecast: "final loss", row: "idx" };
const TOKEN = /"[^"]*"?|'[^']*'|in the fit\b|residual ?%|final loss\b|[<>=!]+|&&?|\|\|?|[()[\],]|(?:[^\s<>=!&|()[\],"]|(?<=\d),(?=\d{3}\b))+/g;
const SYNONYMS = { "==": "=", "<>": "!=", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not", "[": "(", "]": ")" };
const TYPOGRAPHY = { "“": '"', "”": '"', "‘": "'", "’": "'", "≤": "<=", "≥": ">=", "≠": "!=", "−": "-" };
const COMPARISONS = ["=", "!=", "<", "<=", ">", ">="];
const MOST_SUGGESTED = 6;
const lowerCaseLines = [];

class NotUnderstood extends Error {}

/** The filter stops in the middle, as it does while it is being typed. */
class Unfinished extends NotUnderstood {}

/** Gives `test`, which is null for an empty filter, the `columns` that it names, and `hints` on parts that match no row. */
function parseFilter(query) {
  const plain = query.trim().toLowerCase().replace(/[“”‘’≤≥≠−]/g, (sign) => TYPOGRAPHY[sign]);
  const parser = new FilterParser((plain.match(TOKEN) ?? []).map((token) => (Object.hasOwn(SYNONYMS, token) ? SYNONYMS[token] : token)));
  try {
    return { test: plain ? parser.whole() : null, columns: parser.columns, hints: parser.hints };
  } catch (error) {
    // A name such as `d=512_l=8` looks like a condition.
    if (error instanceof NotUnderstood && ALL_ROWS.some(anywhere(plain))) return { test: anywhere(plain), columns: [], hints: [] };
    throw error;
  }
}

/** Each method reads one part of the filter, and returns its test of a row. */
class FilterParser {
  columns = [];
  hints = [];

  constructor(tokens) {
    this.tokens = tokens;
  }

  take(...wanted) {
    return wanted.every((token, n) => this.tokens[n] === token) && this.tokens.splice(0, wanted.length);
  }

  whole() {
    const test = this.alternatives();
    if (this.tokens.length) throw new NotUnderstood("A ) has no ( before it.");
    return test;
  }

  alternatives() {
    const tests = [this.parts()];
    while (this.take("or")) tests.push(this.parts());
    return (row) => tests.some((test) => test(row));
  }

  parts() {
    const tests = [this.part()];
    while (this.tokens.length && !["or", ")"].includes(this.tokens[0])) {
      this.take("and") || this.take(",");
      tests.push(this.part());
    }
    return (row) => tests.every((test) => test(row));
  }

  part() {
    if (this.take("not")) return negated(this.part());
    if (this.take("(")) {
      const test = this.alternatives();
      if (!this.take(")")) throw new Unfinished("A ( is not closed.");
      return test;
    }
    let left = this.operand();
    if (columnCalled(left)) {
      if (this.take("is", "not")) return negated(this.comparison(left, "=", this.operand()));
      if (this.take("is")) return this.comparison(left, "=", this.operand());
      if (this.take("not", "in")) return negated(this.list(left));
      if (this.take("in")) return this.list(left);
    }
    const tests = [];
    while (/^[<>=!]/.test(this.tokens[0] ?? "")) {
      const operator = this.tokens.shift();
      if (!COMPARISONS.includes(operator)) throw new NotUnderstood(`${operator} is none of ${COMPARISONS.join(" ")}.`);
      const right = this.operand();
      tests.push(this.comparison(left, operator, right));
      left = right;
    }
    if (tests.length) return (row) => tests.every((test) => test(row));
    const hint = columnCalled(left) ? `${left} is a column. Compare it, as in ${left} = …` : `No cell has “${unquoted(left)}”.`;
    return this.hinted(anywhere(unquoted(left)), () => hint);
  }

  operand() {
    const token = this.tokens.shift();
    if (token === undefined) throw new Unfinished("The filter is not finished.");
    if (/^(?:[-+*/^]+|[<>=!()].*|,|and|or)$/.test(token)) {
      throw new NotUnderstood(`“${token}” was not understood here. Write conditions such as 3 < ${DATA.loss ?? "idx"} < 4.`);
    }
    return token;
  }

  list(column) {
    if (this.tokens.length && !this.take("(")) throw new NotUnderstood(`Write ${column} in (a, b).`);
    const items = [];
    while (!this.take(")")) {
      if (this.take(",")) continue;
      const item = this.operand();
      items.push(...(item === unquoted(item) ? item.split(",") : [item]));
    }
    const tests = items.map((item) => this.comparison(column, "=", item));
    return (row) => tests.some((test) => test(row));
  }

  comparison(left, operator, right) {
    const [name, other] = [left, right].map(columnCalled);
    if (!name && other) return this.comparison(right, operator.replace(/[<>]/, (sign) => (sign === "<" ? ">" : "<")), left);
    if (!name) throw noColumn(Number.isNaN(parseNumber(left)) ? left : right);
    const wanted = unquoted(right);
    const number = parseNumber(name === ALIASES.residual ? wanted.replace(/%$/, "") : wanted);
    const isOfColumns = other && hasNumbers(other) && hasNumbers(name);
    const bound = isOfColumns ? (row) => value(other, row) : () => number;
    this.columns.push(name, ...(isOfColumns ? [other] : []));
    if (operator === "=" || operator === "!=") {
      const equals = (row) => isSame(value(name, row), bound(row)) || wordsOf(name, row).includes(wanted);
      return operator === "=" ? this.hinted(equals, () => `No row has ${left} = ${wanted}. ${valuesOf(name)}`) : negated(equals);
    }
    if (!hasNumbers(name)) throw new NotUnderstood(`${name} holds no numbers, so ${operator} cannot compare it.`);
    if (!isOfColumns && Number.isNaN(number)) throw new NotUnderstood(`${operator} needs a number, and “${wanted}” is none.`);
    const sign = operator[0] === "<" ? -1 : 1;
    const test = (row) => {
      const pair = [value(name, row), bound(row)];
      if (pair.some((each) => typeof each !== "number")) return false;
      return isSame(...pair) ? operator.endsWith("=") : sign * (pair[0] - pair[1]) > 0;
    };
    return this.hinted(test, () => `No row has ${left} ${operator} ${wanted}. ${spanOf(name)}`);
  }

  hinted(test, hint) {
    if (!ALL_ROWS.some(test)) this.hints.push(hint());
    return test;
  }
}

function negated(test) {
  return (row) => !test(row);
}

function unquoted(token) {
  return token.replace(/^"([^"]*)"?$|^'(.*)'$/, "$1$2");
}

function columnCalled(token) {
  return [token, token.replace(/[./-]/g, "_"), ALIASES[token.replace(/ ?%$/, "")]].find((name) => NAMES.includes(name) && Number.isNaN(parseNumber(token)));
}

function noColumn(typed) {
  if (!Number.isNaN(parseNumber(typed))) return new NotUnderstood("A comparison needs a column on one side.");
  const near = NAMES.filter((name) => name.includes(typed) || (name.length > 2 && typed.includes(name))).slice(0, MOST_SUGGESTED);
  return new NotUnderstood(`There is no column ${typed} in this page.${near.length ? ` It has ${near.join(", ")}.` : ""}`);
}

/** What a cell may be called. The fit's verdict on a row also goes by its first word, such as `beaten`. */
function wordsOf(name, row) {
  const shown = text(name, row).toLowerCase();
  return name === ALIASES.fit ? [shown.split(":")[0], shown] : [shown];
}

function valuesOf(name) {
  const values = [...new Set(ALL_ROWS.map((row) => wordsOf(name, row)[0]))].filter(Boolean);
  const isFew = values.length <= MOST_SUGGESTED;
  const listed = `It has ${values.slice(0, MOST_SUGGESTED).map((each) => each.slice(0, 30)).join(", ")}${isFew ? "" : " and more"}.`;
  return isFew || !hasNumbers(name) ? listed : spanOf(name);
}

function spanOf(name) {
  const numbers = Float64Array.from(ALL_ROWS.map((row) => value(name, row)).filter((cell) => typeof cell === "number")).sort();
  return `It runs from ${spelt(numbers[0])} to ${spelt(numbers.at(-1))}.`;
}

function isSame(one, other) {
  return typeof one === "number" && typeof other === "number" && Math.abs(one - other) <= 1e-9 * Math.abs(other);
}

/** A number matches a cell of that value, or one that is shown so. A word matches within any text. */
function anywhere(wanted) {
  const number = parseNumber(wanted);
  if (!Number.isNaN(number)) {
    return (row) => NAMES.some((name) => isSame(value(name, row), number) || isShownAs(name, row, number, wanted));
  }
  const texts = (row) => NAMES.filter((name) => typeof DATA.columns[name][row] !== "number").map((name) => text(name, row));
  return (row) => (lowerCaseLines[row] ??= texts(row).join("\n").toLowerCase()).includes(wanted);
}

function isShownAs(name, row, number, wanted) {
  const cell = value(name, row);
  if (typeof cell === "string") return cell.toLowerCase().split(/[^\w.]+/).includes(wanted);
  if (cell === null || Math.abs(cell - number) >= 0.01 * Math.abs(number)) return false;
  return [text(name, row), brief(name, row)].map(parseNumber).includes(number);
}
