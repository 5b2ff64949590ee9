"use strict";
// The lists that the panes are made of. page.js follows this in the same script.
// Whatever comes from the data reaches the document through textContent alone.

const ROW_HEIGHT = 20;
const byId = (id) => document.getElementById(id);

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

/** A list that makes only the rows in view, so that its length costs nothing. */
class List {
  /** It marks what `choice` names: its `lines` and its `step`. `onPick` hears of a new choice. */
  constructor(id, choice, onPick) {
    [this.box, this.choice, this.onPick] = [byId(id), choice, onPick];
    this.rows = this.box.appendChild(element("div", "", "rows"));
    this.items = [];
    /** The index of the item from which the arrow keys go on. */
    this.cursor = -1;
    this.box.tabIndex = 0;
    this.box.addEventListener("scroll", () => this.scrolled());
    this.box.addEventListener("keydown", (event) => this.move(event));
    // A notebook may load the page before it gives the frame a size.
    new ResizeObserver(() => {
      this.reveal(this.cursor);
      this.scrolled();
    }).observe(this.box);
  }

  /**
   * Show `items` from the top. An item has `text` and `lines`. It may have a `kind`, a function
   * that makes the `cells` before its text, and the `steps` that it stands for, slowest first.
   */
  show(items) {
    this.items = items;
    this.cursor = this.find();
    this.resize();
    this.box.scrollTop = 0;
    this.draw();
  }

  /** Return the index of the item that best stands for what is chosen, or -1. */
  find() {
    const { items, choice } = this;
    if (items.some((item) => item.steps)) {
      return items.findIndex((item) => item.steps?.includes(choice.step));
    }
    const places = choice.lines.map((line) => items.findIndex((item) => item.lines[0] === line));
    return places.find((index) => index >= 0) ?? -1;
  }

  /** Go to what has been chosen elsewhere. */
  follow() {
    this.cursor = this.find();
    this.reveal(this.cursor);
  }

  resize() {
    this.rows.style.height = `${this.items.length * ROW_HEIGHT}px`;
  }

  scrolled() {
    this.draw();
  }

  draw() {
    const top = Math.floor(this.box.scrollTop / ROW_HEIGHT);
    const first = Math.max(0, Math.min(top, this.items.length) - 5);
    const shown = this.items.slice(first, top + this.box.clientHeight / ROW_HEIGHT + 6);
    this.rows.style.paddingTop = `${first * ROW_HEIGHT}px`;
    this.rows.replaceChildren(...shown.map((item, at) => this.row(item, first + at)));
  }

  row(item, index) {
    const row = element("div", "", `row ${item.kind ?? ""}`);
    row.append(...(item.cells?.() ?? []), element("span", item.text, "text"));
    row.title = item.text;
    row.classList.toggle("chosen", item.lines.some((line) => this.choice.lines.includes(line)));
    row.classList.toggle("current", index === this.cursor);
    if (List.leads(item)) {
      row.classList.add("linked");
      row.addEventListener("click", () => this.onPick(this, index));
    }
    return row;
  }

  static leads(item) {
    return item.lines.length > 0 || item.steps !== undefined;
  }

  move(event) {
    const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!direction) return;
    let at = this.cursor + direction;
    while (this.items[at] && !List.leads(this.items[at])) at += direction;
    if (!this.items[at]) return;
    event.preventDefault();
    this.onPick(this, at);
    this.reveal(at);
  }

  /** Return the top and the height of a row. */
  extent(index) {
    return [index * ROW_HEIGHT, ROW_HEIGHT];
  }

  reveal(index) {
    if (index < 0 || !this.box.clientHeight) return;
    const [top, height] = this.extent(index);
    const offset = top - this.box.scrollTop;
    if (offset < 0 || offset > this.box.clientHeight - height) {
      this.box.scrollTop = top - this.box.clientHeight / 4;
    }
  }
}

/** A list whose long rows wrap. Their heights differ, so it makes them all. */
class WrappingList extends List {
  resize() {}

  scrolled() {}

  draw() {
    this.rows.replaceChildren(...this.items.map((item, at) => this.row(item, at)));
  }

  extent(index) {
    const { offsetTop, offsetHeight } = this.rows.children[index];
    return [offsetTop - ROW_HEIGHT, offsetHeight + ROW_HEIGHT]; // The file's name stays on top.
  }
}
