"use strict";
// Whatever comes from the data reaches the document through textContent alone.

const ROW_HEIGHT = 20;
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

// `lines` are the chosen lines of source, and `step` is the index of the chosen kernel.
const state = { recording: null, program: null, lines: new Set(), step: null };

function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function scaled(amount, units) {
  const power = Math.min(Math.floor(Math.log10(Math.max(amount, 1)) / 3), units.length - 1);
  return `${(amount / 1000 ** power).toFixed(1)} ${units[power]}`;
}
const duration = (seconds) => scaled(seconds * 1e6, ["us", "ms", "s"]);
const size = (bytes) => (bytes < 1000 ? `${bytes} B` : scaled(bytes, ["B", "kB", "MB", "GB"]));
const number = (n) => n.toLocaleString("en");
const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const percent = (share) => `${Math.round(100 * share)}%`;
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const linesOf = (line) => (line === null ? [] : [line]);
const isChosen = (item) => item.lines.some((line) => state.lines.has(line));

/** A list that makes only the rows in view, so that its length costs nothing. */
class List {
  constructor(id) {
    this.box = byId(id);
    this.rows = this.box.appendChild(element("div", "", "rows"));
    this.items = [];
    this.box.tabIndex = 0;
    this.box.addEventListener("scroll", () => this.draw());
    this.box.addEventListener("keydown", (event) => this.move(event));
    new ResizeObserver(() => this.draw()).observe(this.box);
  }

  /** An item has `text` and `lines`, and may have `number`, `tag`, `seconds`, `kind` and `step`. */
  show(items) {
    this.items = items;
    this.cursor = -1;
    this.slowest = largest(items.map((item) => item.seconds ?? 0));
    this.rows.style.height = `${items.length * ROW_HEIGHT}px`;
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
    if (item.number) row.append(element("span", item.number, "number"));
    if (item.tag) row.append(element("span", item.tag.text, `tag ${item.tag.kind}`));
    if (this.slowest && item.kind !== "file") {
      const time = element("span", item.seconds ? duration(item.seconds) : "", "time");
      time.style.setProperty("--share", `${(100 * (item.seconds ?? 0)) / this.slowest}%`);
      row.append(time);
    }
    row.append(element("span", item.text));
    row.title = item.title ?? item.text;
    row.classList.toggle("chosen", isChosen(item));
    row.classList.toggle("current", item.step === state.step);
    if (List.leads(item)) {
      row.classList.add("linked");
      row.addEventListener("click", () => this.pick(index));
    }
    return row;
  }

  static leads(item) {
    return item.lines.length > 0 || item.step !== undefined;
  }

  pick(index) {
    this.cursor = index;
    choose(this.items[index].lines, this.items[index].step, this);
  }

  move(event) {
    const direction = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!direction) return;
    let at = this.cursor + direction;
    while (this.items[at] && !List.leads(this.items[at])) at += direction;
    if (!this.items[at]) return;
    event.preventDefault();
    this.reveal(at);
    this.pick(at);
  }

  reveal(index) {
    const offset = index * ROW_HEIGHT - this.box.scrollTop;
    if (index >= 0 && (offset < 0 || offset > this.box.clientHeight - ROW_HEIGHT)) {
      this.box.scrollTop = index * ROW_HEIGHT - this.box.clientHeight / 4;
    }
  }
}

const [source, graph, kernels, guards] = ["source", "graph", "kernels", "guards"].map(
  (id) => new List(id),
);

/** Mark `lines` everywhere, and bring them into view in each list but the one clicked. */
function choose(lines, step, origin) {
  if (origin === source) openRegion(data.regions.find((each) => each.lines.includes(lines[0])));
  state.lines = new Set(lines);
  state.step = step ?? kernels.items.find(isChosen)?.step ?? null;
  for (const list of [source, graph, kernels, guards]) {
    const wanted = list === kernels ? (item) => item.step === state.step : isChosen;
    if (list !== origin) list.reveal(list.items.findIndex(wanted));
    list.draw();
  }
  showCode();
  drawArena();
}

/** Show the graph and kernels of a region, if it is compiled. */
function openRegion(region) {
  const at = region?.recording ?? null;
  if (at === null || data.compiled[at] === state.recording) return;
  const { cursor } = source;
  byId("recording").value = at;
  state.lines = new Set();
  showRecording();
  source.cursor = cursor;
}

/** Return what stands beside each line of source: its region, or its share of the time. */
function tags() {
  const found = new Map();
  data.regions.forEach(({ lines }, at) => {
    for (const line of lines) found.set(line, { text: `R${at + 1}`, kind: "region" });
  });
  for (const { line, share } of data.lines) {
    const kind = found.has(line) ? "region python" : "python";
    found.set(line, { text: percent(share), kind });
  }
  return (line) => data.regions.length && (found.get(line) ?? { text: "", kind: "" });
}

function showSource() {
  // A fused kernel's time is shared equally among its lines.
  const seconds = new Map();
  for (const step of state.program?.steps ?? []) {
    for (const line of step.lines) {
      seconds.set(line, (seconds.get(line) ?? 0) + step.seconds / step.lines.length);
    }
  }
  const refused = new Set(data.refusals.flatMap((refusal) => linesOf(refusal.line)));
  const [items, tagOf] = [[], tags()];
  for (const { file, lines } of data.files) {
    items.push({ text: file, kind: "file", lines: [] });
    lines.forEach(([at, text, line], index) => {
      if (index && lines[index - 1][0] < at - 1) items.push({ number: "...", text: "", lines: [] });
      const kind = refused.has(line) ? "warn" : "";
      const figures = { number: at, tag: tagOf(line), seconds: seconds.get(line) };
      items.push({ text, kind, lines: linesOf(line), ...figures });
    });
  }
  source.show(items);
}

function showFiltered(list, rows, noun) {
  const id = list.box.id;
  const wanted = byId(`${id}-filter`).value.toLowerCase();
  const found = rows.filter(([text]) => text.toLowerCase().includes(wanted));
  list.show(found.map(([text, line]) => ({ text, lines: linesOf(line) })));
  byId(`${id}-count`).textContent = wanted ? `${number(found.length)} found` : noun;
}

function showGraph() {
  const { nodes, inputs } = state.recording;
  showFiltered(graph, nodes, count(nodes.length - inputs - 1, "node"));
}

function showGuards() {
  const all = state.recording.guards;
  showFiltered(guards, all, `${number(all.length)}, checked at each call`);
}

function showKernels() {
  const items = state.program.steps.map(({ name, native, seconds, lines }, step) => {
    return { number: step + 1, text: name, kind: native ? "" : "warn", seconds, lines, step };
  });
  if (byId("slowest").checked) items.sort((a, b) => b.seconds - a.seconds);
  kernels.show(items);
  byId("sorting").hidden = !kernels.slowest;
  byId("kernels-count").textContent = number(items.length);
}

function showCode() {
  const step = state.program?.steps[state.step];
  const figures = step ? [`step ${state.step + 1}`, size(step.bytes)] : [];
  if (step?.seconds) figures.push(duration(step.seconds));
  if (step?.seconds && step.flops) {
    figures.push(`${(step.flops / step.seconds / 1e9).toFixed(1)} GFLOP/s`);
  }
  const otherwise = state.lines.size ? "No kernel comes from this line." : "Click a kernel.";
  byId("kernel-figures").textContent = figures.join(", ");
  byId("code").textContent = step ? state.program.code[step.code] : state.program?.text ?? otherwise;
}

/** Steps run from left to right, and addresses from the bottom up. */
function drawArena() {
  const canvas = byId("arena");
  const { steps = [], blocks = [] } = state.program ?? {};
  const top = largest(blocks.map(([start, bytes]) => start + bytes));
  byId("arena-size").textContent = top
    ? `${size(top)} in ${count(blocks.length, "block")}; steps run left to right, addresses upward`
    : "this program needs no working memory";
  const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
  const height = (canvas.height = canvas.clientHeight * devicePixelRatio);
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const [usual, marked] = ["--block", "--mark"].map((name) => style.getPropertyValue(name));
  const [across, up] = [width / steps.length, height / top];
  blocks.forEach(([start, bytes, first, last], index) => {
    pen.fillStyle = state.step !== null && first <= state.step && state.step <= last ? marked : usual;
    pen.globalAlpha = 0.55 + 0.15 * (index % 4);
    const sides = [(last - first + 1) * across, bytes * up].map((side) => Math.max(side - 1, 1));
    pen.fillRect(first * across, height - (start + bytes) * up, ...sides);
  });
  if (top && state.step !== null) {
    [pen.fillStyle, pen.globalAlpha] = [style.color, 1];
    pen.fillRect((state.step + 0.5) * across, 0, 1, height);
  }
}

function showProgram() {
  const { steps } = (state.program = state.recording.executables[byId("program").value]);
  const native = steps.filter((step) => step.native).length;
  const seconds = steps.reduce((sum, step) => sum + step.seconds, 0);
  const note = byId("program").value > 0 ? "A backward is not timed." : state.recording.note;
  const region = state.recording.region ? `Region ${state.recording.region}: ` : "";
  byId("headline").textContent = state.program.text ? "This program runs on a GPU." :
    `${region}${count(native, "native kernel")} and ${count(steps.length - native, "ATen call")}` +
    (seconds ? ` take ${duration(seconds)}.` : `. ${note}`);
  showKernels();
  showSource();
  choose(state.lines);
}

function fill(id, labels) {
  byId(id).replaceChildren(...labels.map((label, at) => new Option(label, at)));
  byId(id).hidden = labels.length < 2;
}

function showRecording() {
  state.recording = data.compiled[byId("recording").value];
  fill("program", state.recording.executables.map((program) => program.title));
  showGraph();
  showGuards();
  showProgram();
}

function showEvents() {
  const add = (heading, why) => {
    const item = byId("events").appendChild(element("li"));
    item.append(element("b", heading), element("span", why));
    return item;
  };
  for (const { why, calls, source, advice, line } of data.refusals) {
    const item = add(calls ? `${count(calls, "call")} ran eagerly: ` : "Calls run eagerly: ", why);
    if (advice) item.append(element("div", advice));
    if (!source) continue;
    item.append(element("div", `line ${source.line}: ${source.text}`));
    item.classList.add("linked");
    item.addEventListener("click", () => choose([line]));
  }
  for (const { why, calls } of data.misses) add(`${count(calls, "call")} missed: `, why);
  if (!byId("events").children.length) add("", "None.");
}

function showRegions() {
  const add = (heading, className, text, notes, action) => {
    const item = byId("regions").appendChild(element("li", "", "linked"));
    item.append(element("b", heading, className), element("span", text));
    item.append(...notes.filter(Boolean).map((note) => element("div", note)));
    item.addEventListener("click", action);
  };
  data.regions.forEach((region, at) => {
    const counts =
      `${count(region.operators, "operator")}; ${count(region.replays, "replay")} and ` +
      count(region.other_runs, "other run");
    const miss = region.last_miss && `The last guard missed: ${region.last_miss}`;
    add(`R${at + 1} `, "region", `${region.place}, in ${region.function}`, [counts, miss], () => {
      openRegion(region);
      choose(region.lines);
    });
  });
  if (data.lines.length) {
    const heading = "These lines stay Python, with rough estimates of their shares of the time:";
    byId("regions").append(element("li", heading));
  }
  for (const { share, source, why, advice, line, is_users } of data.lines) {
    const notes = [why, is_users && advice];
    add(`${percent(share)} `, "", `line ${source.line}: ${source.text}`, notes, () => choose([line]));
  }
  byId("regions-share").textContent = `about ${percent(data.replayed_share)} of operators replayed`;
  byId("regions-pane").hidden = !data.regions.length;
  document.body.classList.toggle("split", data.regions.length > 0);
}

function start() {
  document.title = `${data.name} - ostinato`;
  byId("name").textContent = data.name;
  const made = [[data.compiles, "compile"], [data.cache_hits, "cache hit"]]
    .filter(([times]) => times)
    .map(([times, what]) => count(times, what))
    .join(" and ");
  byId("calls").textContent =
    `${number(data.replays)} replayed, ${number(data.recordings)} recorded, ` +
    `${number(data.eager_calls)} eager. ` +
    (made ? `${made} took ${data.compile_seconds.toFixed(2)} s.` : "");
  const total = data.compiled.filter(({ region }) => !region).length + data.omitted;
  const label = ({ region }, at) => (region ? `Region ${region}` : `Recording ${at + 1} of ${total}`);
  fill("recording", data.compiled.map(label));
  showEvents();
  showRegions();
  if (!data.compiled.length) {
    document.body.classList.add("nothing-compiled");
    byId("headline").textContent = "Nothing is compiled: that happens once two recordings agree.";
    showSource();
    return;
  }
  byId("recording").addEventListener("change", showRecording);
  byId("program").addEventListener("change", showProgram);
  byId("slowest").addEventListener("change", showKernels);
  byId("graph-filter").addEventListener("input", showGraph);
  byId("guards-filter").addEventListener("input", showGuards);
  byId("arena").addEventListener("click", ({ offsetX, target }) => {
    const step = Math.floor((offsetX / target.clientWidth) * state.program.steps.length);
    if (state.program.steps[step]) choose(state.program.steps[step].lines, step);
  });
  new ResizeObserver(drawArena).observe(byId("arena"));
  showRecording();
}

start();
