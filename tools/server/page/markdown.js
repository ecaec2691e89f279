/**
 * Shows Markdown as DOM nodes. The text never reaches an HTML parser, so any HTML in it stays text.
 *
 * There are three steps: lines become blocks, the text in a block becomes spans, and the DOM is patched to match. The first
 * two give a tree in which a node is either a string or `{ tag, attributes, children }`. Nesting is limited, which keeps
 * the time linear in the length of the text.
 *
 * Unlike CommonMark, this keeps line breaks, and has no indented code, underlined headings, entities or reference links.
 */

/** Quotes and lists that are nested deeper than this are shown as text. */
const DEEPEST_BLOCK = 12;
/** At most this many marks, such as `*` or `[`, wait for their partners. Older ones stay text. */
const MOST_OPENERS = 24;
const TAB_COLUMNS = 4;
const LINK_PROTOCOLS = ["http:", "https:", "mailto:"];

/** Keeps an element in step with a text that grows. Nodes that do not change stay, and with them the user's selection. */
export class MarkdownView {
  #root;
  #text = "";
  /** Each block on show, as `{ line, node }`, where `line` is the index of its first line. */
  #blocks = [];

  constructor(root) {
    this.#root = root;
  }

  show(text) {
    if (text === this.#text) return;
    // More text can change the last block or join it to the one before. Earlier blocks need no second reading.
    const settled = text.startsWith(this.#text) ? Math.max(0, this.#blocks.length - 2) : 0;
    const firstLine = settled > 0 ? this.#blocks[settled].line : 0;
    const stale = this.#blocks.slice(settled);
    const fresh = readBlocks(text.split(/\r\n?|\n/), firstLine, 0);
    patchChildren(this.#root, this.#root.childNodes[settled], nodesOf(stale), nodesOf(fresh));
    this.#blocks = this.#blocks.slice(0, settled).concat(fresh);
    this.#text = text;
  }
}

function element(tag, children = [], attributes = {}) {
  return { tag, attributes, children };
}

function nodesOf(blocks) {
  return blocks.map((block) => block.node);
}

// Blocks. A reader takes the lines, the index of a block's first line and the depth of nesting. It returns the block's
// `node`, and its `end`: the index of the line after it.

const FENCE = /^[ \t]*(`{3,}(?=[^`]*$)|~{3,})/;
const HEADING = /^[ \t]*(#{1,6})[ \t]/;
const QUOTE = /^[ \t]*> ?/;
const ITEM = /^[ \t]*(?:[-*+]|(\d{1,9})[.)])(?:[ \t]|$)/;

function readBlocks(lines, firstLine, depth) {
  const blocks = [];
  let line = firstLine;
  while (line < lines.length) {
    if (isBlank(lines[line])) {
      line += 1;
      continue;
    }
    const read = readerAt(lines, line, depth) ?? readParagraph;
    const { node, end } = read(lines, line, depth);
    blocks.push({ line, node });
    line = end;
  }
  return blocks;
}

/** The reader for the block that starts at a line, or null for plain text. */
function readerAt(lines, at, depth) {
  const line = lines[at];
  const mayNest = depth < DEEPEST_BLOCK;
  if (FENCE.test(line)) return readCode;
  if (HEADING.test(line)) return readHeading;
  if (isRule(line)) return readRule;
  if (mayNest && QUOTE.test(line)) return readQuote;
  if (mayNest && ITEM.test(line)) return readList;
  if (startsTable(line, lines[at + 1] ?? "")) return readTable;
  return null;
}

/** The index of the first line from `start` on that does not belong. `belongs` gets a line and its index. */
function endOfRun(lines, start, belongs) {
  let end = start;
  while (end < lines.length && belongs(lines[end], end)) end += 1;
  return end;
}

function readParagraph(lines, start, depth) {
  const end = endOfRun(lines, start + 1, (line, at) => !isBlank(line) && !readerAt(lines, at, depth));
  const trimmed = lines.slice(start, end).map((line) => line.trim());
  return { node: element("p", readSpans(trimmed.join("\n"))), end };
}

function readHeading(lines, start) {
  const [opening, hashes] = HEADING.exec(lines[start]);
  const title = lines[start].slice(opening.length).trim();
  const spans = readSpans(title.replace(/ #+$/, ""));
  return { node: element(`h${hashes.length}`, spans), end: start + 1 };
}

function isRule(line) {
  return /^(-{3,}|\*{3,}|_{3,})$/.test(line.replaceAll(" ", ""));
}

function readRule(lines, start) {
  return { node: element("hr"), end: start + 1 };
}

/** A fence that is not closed yet takes all the remaining lines. */
function readCode(lines, start) {
  const [opening, fence] = FENCE.exec(lines[start]);
  const indent = indentOf(opening);
  const closesFence = (line) => {
    const text = line.trim();
    return text.startsWith(fence) && /^(`+|~+)$/.test(text) && indentOf(line) < indent + TAB_COLUMNS;
  };
  const closing = endOfRun(lines, start + 1, (line) => !closesFence(line));
  const code = lines.slice(start + 1, closing).map((line) => dedent(line, indent));
  const [language] = lines[start].slice(opening.length).trim().split(/\s/, 1);
  const button = element("button", ["Copy code"], { class: "copy-code quiet" });
  const caption = element("figcaption", [element("span", [language]), button]);
  const listing = element("pre", [element("code", [code.join("\n")])], { tabindex: "0", dir: "ltr" });
  return { node: element("figure", [caption, listing]), end: closing + 1 };
}

function readQuote(lines, start, depth) {
  const end = endOfRun(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return { node: element("blockquote", nodesOf(readBlocks(inner, 0, depth + 1))), end };
}

function readList(lines, start, depth) {
  const [, firstNumber] = ITEM.exec(lines[start]);
  const items = [];
  let end = start;
  while (end < lines.length && startsItem(lines[end], Boolean(firstNumber))) {
    const item = readItem(lines, end, depth);
    items.push(item.node);
    end = item.end;
  }
  const node = firstNumber ? element("ol", items, { start: firstNumber }) : element("ul", items);
  return { node, end };
}

function startsItem(line, isNumbered) {
  const match = ITEM.exec(line);
  return match !== null && Boolean(match[1]) === isNumbered && !isRule(line);
}

/** An item has the lines that are indented two columns past its marker. Models often indent no further, even after `1.`. */
function readItem(lines, start, depth) {
  const [marker] = ITEM.exec(lines[start]);
  const indent = indentOf(marker);
  const textColumn = indent + marker.trimStart().length;
  const end = endOfRun(lines, start + 1, (line) => isBlank(line) || indentOf(line) >= indent + 2);
  const rest = lines.slice(start + 1, end);
  const firstOfRest = rest.find((line) => !isBlank(line)) ?? "";
  const margin = Math.min(textColumn, indentOf(firstOfRest));
  const inner = [lines[start].slice(marker.length), ...rest.map((line) => dedent(line, margin))];
  return { node: element("li", nodesOf(readBlocks(inner, 0, depth + 1))), end };
}

function startsTable(header, divider) {
  if (!header.includes("|") || !divider.includes("|")) return false;
  const columns = cellsOf(divider);
  return columns.every((cell) => /^:?-+:?$/.test(cell)) && columns.length === cellsOf(header).length;
}

function readTable(lines, start) {
  const alignments = cellsOf(lines[start + 1]).map(alignmentOf);
  const readRow = (line, tag) => {
    const cells = cellsOf(line).map((cell, at) => element(tag, readSpans(cell), { class: alignments[at] ?? "start" }));
    return element("tr", cells);
  };
  const end = endOfRun(lines, start + 2, (line) => line.includes("|"));
  const head = element("thead", [readRow(lines[start], "th")]);
  const rows = lines.slice(start + 2, end).map((line) => readRow(line, "td"));
  const table = element("table", [head, element("tbody", rows)]);
  return { node: element("div", [table], { class: "table", tabindex: "0" }), end };
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function alignmentOf(divider) {
  if (!divider.endsWith(":")) return "start";
  return divider.startsWith(":") ? "center" : "end";
}

function isBlank(line) {
  return line.trim() === "";
}

function indentOf(line) {
  const [space] = /^[ \t]*/.exec(line);
  return space.replaceAll("\t", " ".repeat(TAB_COLUMNS)).length;
}

/** A line without its first `columns` of indentation. */
function dedent(line, columns) {
  let at = 0;
  let removed = 0;
  while (removed < columns && (line[at] === " " || line[at] === "\t")) {
    removed += line[at] === "\t" ? TAB_COLUMNS : 1;
    at += 1;
  }
  return line.slice(at);
}

// Spans.

/** What may mean something in a block's text: an escape, backticks, emphasis, a bracket or an address. */
const MARK = /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<(?:https?|mailto):[^\s<>]+>|\bhttps?:\/\/[^\s<>[\]`]+/g;
/** The `(address "title")` after a link's label. The address may hold pairs of parentheses. */
const DESTINATION = /\(((?:[^\s()]|\([^\s()]*\)){1,2048})(?: "[^"\n]{0,256}")?\)/y;

function readSpans(text) {
  return new SpanReader(text).read();
}

/** Reads a block's text in one pass. An opening mark is kept as text until a closing mark claims what came after it. */
class SpanReader {
  #text;
  #at = 0;
  #nodes = [];
  /** The marks that wait for a partner, each with its `index` in `#nodes`. */
  #openers = [];
  /** For each length, where the runs of that many backticks start. The nearest is last. */
  #backticks = new Map();

  constructor(text) {
    this.#text = text;
    const runs = [...text.matchAll(/`+/g)];
    for (const run of runs.reverse()) {
      const length = run[0].length;
      if (!this.#backticks.has(length)) this.#backticks.set(length, []);
      this.#backticks.get(length).push(run.index);
    }
  }

  read() {
    for (;;) {
      MARK.lastIndex = this.#at;
      const match = MARK.exec(this.#text);
      this.#nodes.push(this.#text.slice(this.#at, match?.index));
      if (!match) return joinTexts(this.#nodes);
      this.#at = MARK.lastIndex;
      this.#readMark(match[0]);
    }
  }

  #readMark(mark) {
    switch (mark[0]) {
      case "\\":
        return this.#nodes.push(mark[1]);
      case "`":
        return this.#readCode(mark);
      case "!":
      case "[":
        return this.#open(mark, { symbol: "[" });
      case "]":
        return this.#closeLink();
      case "<":
        return this.#addAddress(mark.slice(1, -1));
      case "h":
        return this.#readBareAddress(mark);
      default:
        return this.#readEmphasis(mark);
    }
  }

  #open(mark, opener) {
    this.#openers.push({ ...opener, index: this.#nodes.length });
    this.#nodes.push(mark);
    if (this.#openers.length > MOST_OPENERS) this.#openers.shift();
  }

  /** Takes the nodes after an opener. Marks that opened among them can no longer close. */
  #takeAfter(opener) {
    this.#openers.length = this.#openers.indexOf(opener) + 1;
    return joinTexts(this.#nodes.splice(opener.index + 1));
  }

  #readCode(mark) {
    const starts = this.#backticks.get(mark.length) ?? [];
    while (starts.at(-1) < this.#at) starts.pop();
    if (starts.length === 0) {
      this.#nodes.push(mark);
      return;
    }
    const end = starts.pop();
    const code = this.#text.slice(this.#at, end);
    const isPadded = code.startsWith(" ") && code.endsWith(" ") && !isBlank(code);
    this.#nodes.push(element("code", [isPadded ? code.slice(1, -1) : code]));
    this.#at = end + mark.length;
  }

  #readEmphasis(mark) {
    const run = emphasisRun(mark, this.#text[this.#at - mark.length - 1], this.#text[this.#at]);
    let unused = mark;
    while (run.closes && unused) {
      const opener = this.#openers.findLast((candidate) => arePartners(candidate, run));
      if (!opener) break;
      const opening = this.#nodes[opener.index];
      const used = Math.min(2, opening.length, unused.length);
      const children = this.#takeAfter(opener);
      this.#nodes.push(element(emphasisTag(run.symbol, used), children));
      this.#nodes[opener.index] = opening.slice(used);
      if (used === opening.length) this.#openers.pop();
      unused = unused.slice(used);
    }
    if (run.opens && unused) this.#open(unused, run);
    else this.#nodes.push(unused);
  }

  /** An image becomes a link too, so that nothing is fetched. */
  #closeLink() {
    const opener = this.#openers.findLast((candidate) => candidate.symbol === "[");
    DESTINATION.lastIndex = this.#at;
    const destination = opener && DESTINATION.exec(this.#text);
    const href = destination && allowedAddress(destination[1]);
    if (!href) {
      this.#openers = this.#openers.filter((candidate) => candidate !== opener);
      this.#nodes.push("]");
      return;
    }
    const label = withoutLinks(this.#takeAfter(opener));
    this.#openers.pop();
    this.#nodes[opener.index] = link(href, label.length > 0 ? label : [href]);
    this.#at += destination[0].length;
  }

  /** Punctuation at the end of an address belongs to the sentence, unless it closes a parenthesis of the address. */
  #readBareAddress(mark) {
    const punctuation = mark.includes("(") ? ".,:;!?*_~'\"" : ".,:;!?*_~'\")";
    let length = mark.length;
    while (punctuation.includes(mark[length - 1])) length -= 1;
    this.#addAddress(mark.slice(0, length));
    this.#at -= mark.length - length;
  }

  #addAddress(address) {
    const href = allowedAddress(address);
    this.#nodes.push(href ? link(href, [address]) : address);
  }
}

/** Whether a run of `*`, `_` or `~` may open and close emphasis, which depends on the characters next to it. */
function emphasisRun(mark, before = " ", after = " ") {
  const symbol = mark[0];
  const isSpace = (character) => /\s/.test(character);
  const isWord = (character) => /[^\s\p{P}\p{S}]/u.test(character);
  const hasUsableLength = symbol === "~" ? mark.length === 2 : mark.length <= 3;
  let opens = hasUsableLength && !isSpace(after) && (isWord(after) || !isWord(before));
  let closes = hasUsableLength && !isSpace(before) && (isWord(before) || !isWord(after));
  if (symbol === "_") {
    // The underscores in snake_case are not emphasis.
    opens &&= !isWord(before);
    closes &&= !isWord(after);
  }
  return { symbol, length: mark.length, opens, closes };
}

/** In `*a**b**c*`, the first `**` could open or close. It must not pair with the single `*`. */
function arePartners(opener, closer) {
  const isAmbiguous = opener.closes || closer.opens;
  const isMismatched = opener.length + closer.length === 3;
  return opener.symbol === closer.symbol && !(isAmbiguous && isMismatched);
}

function emphasisTag(symbol, count) {
  if (symbol === "~") return "del";
  return count === 2 ? "strong" : "em";
}

/** An absolute address as the browser reads it, or null if a link may not go there. */
function allowedAddress(address) {
  if (!URL.canParse(address)) return null;
  const url = new URL(address);
  return LINK_PROTOCOLS.includes(url.protocol) ? url.href : null;
}

function link(href, children) {
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

/** A link's label cannot hold another link. */
function withoutLinks(nodes) {
  return nodes.flatMap((node) => {
    if (typeof node === "string") return node;
    return node.tag === "a" ? node.children : element(node.tag, withoutLinks(node.children));
  });
}

/** Joins strings that follow each other, and drops empty ones. */
function joinTexts(nodes) {
  const joined = [];
  for (const node of nodes) {
    const continuesText = typeof node === "string" && typeof joined.at(-1) === "string";
    if (continuesText) joined[joined.length - 1] += node;
    else if (node !== "") joined.push(node);
  }
  return joined;
}

// The DOM.

/** Makes the children of `parent` from `firstChild` on, which show the nodes `stale`, show the nodes `fresh`. */
function patchChildren(parent, firstChild, stale, fresh) {
  let child = firstChild;
  for (const [at, node] of fresh.entries()) {
    if (!child) {
      parent.append(build(node));
      continue;
    }
    const next = child.nextSibling;
    patch(child, stale[at], node);
    child = next;
  }
  while (child) {
    const next = child.nextSibling;
    child.remove();
    child = next;
  }
}

function patch(target, stale, fresh) {
  if (typeof stale === "string" && typeof fresh === "string") {
    patchText(target, stale, fresh);
  } else if (stale?.tag && stale.tag === fresh.tag) {
    for (const [name, value] of Object.entries(fresh.attributes)) {
      if (stale.attributes[name] !== value) target.setAttribute(name, value);
    }
    patchChildren(target, target.firstChild, stale.children, fresh.children);
  } else {
    target.replaceWith(build(fresh));
  }
}

/** Replaces only the end that differs, because a selection does not survive in text that is replaced. */
function patchText(target, stale, fresh) {
  if (stale === fresh) return;
  let shared = 0;
  while (shared < stale.length && stale[shared] === fresh[shared]) shared += 1;
  target.replaceData(shared, stale.length - shared, fresh.slice(shared));
}

function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const built = document.createElement(node.tag);
  for (const [name, value] of Object.entries(node.attributes)) built.setAttribute(name, value);
  for (const child of node.children) built.append(build(child));
  return built;
}
