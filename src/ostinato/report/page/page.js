// Fills the panes from the data, and links them by line.

const data = JSON.parse(byId("data").textContent);

// `steps` are those of all the recording's programs, and `step` is the index of the chosen one.
// `lines` are the chosen lines of source. A kernel's time belongs to the first of its lines.
const state = { recording: null, steps: [], lines: [], step: null };

function scaled(amount, units) {
  const power = Math.min(Math.floor(Math.log10(Math.max(amount, 1)) / 3), units.length - 1);
  return `${(amount / 1000 ** power).toFixed(1)} ${units[power]}`;
}
const duration = (seconds) => scaled(seconds * 1e6, ["us", "ms", "s"]);
const size = (bytes) => (bytes < 1000 ? `${bytes} B` : scaled(bytes, ["B", "kB", "MB", "GB"]));
const number = (n) => n.toLocaleString("en");
const count = (n, noun) => `${number(n)} ${noun}${n === 1 ? "" : "s"}`;
const percent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${Math.round(100 * share)}%`);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const linesOf = (line) => (line === null ? [] : [line]);
const place = ({ file, line }) => `${file}:${line}`;
const kernelName = ({ name, backward }) => (backward ? `backward ${name}` : name);
const timeCell = (seconds) => element("span", seconds ? duration(seconds) : "", "time");

/** Return a cell with the share that `seconds` have of the recording's time, as text and a bar. */
function shareCell(seconds) {
  const share = seconds / state.recording.seconds;
  const cell = element("span", seconds ? percent(share) : "", "share");
  cell.style.setProperty("--share", `${100 * share}%`);
  return cell;
}

const source = new WrappingList("source", state, pick);
const [graph, kernels, guards] = ["graph", "kernels", "guards"].map(
  (id) => new List(id, state, pick),
);

function pick(list, index) {
  const { lines, steps } = list.items[index];
  if (list === source) openRegion(data.regions.find((each) => each.lines.includes(lines[0])));
  list.cursor = index;
  choose(lines, steps?.[0], list);
}

/** Return the index of a line's slowest step. Kernels whose time is the line's own come first. */
function stepOf(line) {
  const timed = state.recording?.kernels ?? [];
  for (const fits of [({ lines }) => lines[0] === line, ({ lines }) => lines.includes(line)]) {
    const found = timed.find(fits)?.steps[0] ?? state.steps.findIndex(fits);
    if (found >= 0) return found;
  }
  return null;
}

/** Mark `lines` everywhere, and bring them into view in each list but the one clicked. */
function choose(lines, step, origin) {
  state.lines = lines;
  state.step = step ?? lines.map(stepOf).find((found) => found !== null) ?? null;
  for (const list of [source, graph, kernels, guards]) {
    if (list !== origin) list.follow();
    list.draw();
  }
  showCode();
  drawArena();
}

/** Make a click or Enter on `node` run `action`, after which the arrow keys move in the source. */
function link(node, action) {
  const run = () => {
    action();
    source.box.focus({ preventScroll: true });
  };
  node.classList.add("linked");
  node.tabIndex = 0;
  node.addEventListener("click", run);
  node.addEventListener("keydown", ({ key }) => key === "Enter" && run());
}

/** Show the graph and kernels of a region, if it is compiled. */
function openRegion(region) {
  const at = region?.recording ?? null;
  if (at === null || data.compiled[at] === state.recording) return;
  const { scrollTop } = source.box;
  byId("recording").value = at;
  showRecording();
  source.box.scrollTop = scrollTop;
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
  return (line) => {
    const { text = "", kind = "" } = found.get(line) ?? {};
    return data.regions.length ? [element("span", text, `tag ${kind}`)] : [];
  };
}

/** Return the headings of the source's columns of times, and what makes a line's cells. */
function timeColumns() {
  const { times = [], kernels: timed = [] } = state.recording ?? {};
  if (!times.length) return [() => [], () => []];
  const own = new Map(times.map((each) => [each.line, each]));
  const fused = new Set(timed.flatMap(({ lines }) => lines));
  const names = times.some((each) => each.backward) ? ["forward", "backward"] : ["time"];
  const headings = () => [
    element("span", "share", "share"),
    ...names.map((name) => element("span", name, "time")),
  ];
  const cells = (line) => {
    const { seconds = 0, backward = 0 } = own.get(line) ?? {};
    const parts = [seconds - backward, backward].slice(0, names.length).map(timeCell);
    if (!seconds && fused.has(line)) parts[0] = element("span", "fused", "time faint");
    return [shareCell(seconds), ...parts];
  };
  return [headings, cells];
}

function showSource() {
  const refused = new Set(data.refusals.flatMap((refusal) => linesOf(refusal.line)));
  const [items, tagOf, [headings, timesOf]] = [[], tags(), timeColumns()];
  const numbered = (text) => element("span", text, "number");
  for (const { file, lines } of data.files) {
    const cells = () => [numbered(""), ...tagOf(null), ...headings()];
    items.push({ text: file, kind: "file", lines: [], cells });
    lines.forEach(([at, text, line], index) => {
      if (index && lines[index - 1][0] < at - 1) {
        items.push({ text: "", lines: [], cells: () => [numbered("...")] });
      }
      const cells = () => [numbered(at), ...tagOf(line), ...timesOf(line)];
      items.push({ text, kind: refused.has(line) ? "warn" : "", lines: linesOf(line), cells });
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

function kernelItem(kernel, steps, label) {
  const { seconds, lines } = kernel;
  const cells = () => [
    element("span", label, "number"),
    ...(state.recording.seconds ? [shareCell(seconds), timeCell(seconds)] : []),
  ];
  const kind = state.steps[steps[0]].native ? "" : "warn";
  return { text: kernelName(kernel), kind, lines, steps, cells };
}

/** Show the totals of repeated kernels, slowest first, or else each step in its turn. */
function showKernels() {
  const { kernels: timed, executables } = state.recording;
  const isTotalled = timed.length > 0 && byId("slowest").checked;
  const inTurn = ({ title, steps, first }) => [
    ...(executables.length > 1 ? [{ text: title, kind: "file", lines: [] }] : []),
    ...steps.map((step, at) => kernelItem(step, [first + at], at + 1)),
  ];
  const totalled = (kernel) => kernelItem(kernel, kernel.steps, `${kernel.steps.length}×`);
  kernels.show(isTotalled ? timed.map(totalled) : executables.flatMap(inTurn));
  byId("sorting").hidden = !timed.length;
  byId("kernels-count").textContent = isTotalled
    ? "calls, share and total time"
    : `${count(state.steps.length, "step")}, in order`;
}

function showCode() {
  const step = state.steps[state.step];
  const figures = step ? [`step ${state.step - step.program.first + 1}`, size(step.bytes)] : [];
  if (step && state.recording.executables.length > 1) figures[0] += ` of ${step.program.title}`;
  if (step?.seconds) figures.push(duration(step.seconds));
  if (step?.seconds && step.flops) {
    figures.push(`${(step.flops / step.seconds / 1e9).toFixed(1)} GFLOP/s`);
  }
  const onGpu = state.recording?.executables.map(({ text }) => text ?? "").join("\n").trim();
  const otherwise = state.lines.length ? "No kernel comes from this line." : "Click a kernel.";
  byId("kernel-figures").textContent = figures.join(", ");
  byId("code").textContent = step ? step.program.code[step.code] : onGpu || otherwise;
}

/** Return the program whose arena is shown: that of the chosen step, or else the forward. */
const shownProgram = () => state.steps[state.step]?.program ?? state.recording?.executables[0];

/** Steps run from left to right, and addresses from the bottom up. */
function drawArena() {
  const canvas = byId("arena");
  const { steps = [], blocks = [], first: offset } = shownProgram() ?? {};
  const step = state.step === null ? null : state.step - offset;
  const top = largest(blocks.map(([start, bytes]) => start + bytes));
  byId("arena-size").textContent = top
    ? `${size(top)} in ${count(blocks.length, "block")}, step by step`
    : "this program needs no working memory";
  const width = (canvas.width = canvas.clientWidth * devicePixelRatio);
  const height = (canvas.height = canvas.clientHeight * devicePixelRatio);
  const pen = canvas.getContext("2d");
  const style = getComputedStyle(canvas);
  const [usual, marked] = ["--block", "--mark"].map((name) => style.getPropertyValue(name));
  const [across, up] = [width / steps.length, height / top];
  blocks.forEach(([start, bytes, first, last], index) => {
    pen.fillStyle = step !== null && first <= step && step <= last ? marked : usual;
    pen.globalAlpha = 0.55 + 0.15 * (index % 4);
    const sides = [(last - first + 1) * across, bytes * up].map((side) => Math.max(side - 1, 1));
    pen.fillRect(first * across, height - (start + bytes) * up, ...sides);
  });
  if (top && step !== null) {
    [pen.fillStyle, pen.globalAlpha] = [style.color, 1];
    pen.fillRect((step + 0.5) * across, 0, 1, height);
  }
}

function pickInArena({ offsetX, target }) {
  const { steps, first } = shownProgram();
  const at = Math.floor((offsetX / target.clientWidth) * steps.length);
  if (!steps[at]) return;
  choose(steps[at].lines, first + at);
  kernels.box.focus({ preventScroll: true });
}

/** Say what was timed, or why nothing was. */
function showHeadline() {
  const { seconds, note, executables } = state.recording;
  const steps = state.steps.filter((step) => !seconds || step.program.timed);
  const native = steps.filter((step) => step.native).length;
  const backward = steps.reduce((sum, step) => sum + (step.backward ? step.seconds : 0), 0);
  const counts = `${count(native, "native kernel")} and ${count(steps.length - native, "ATen call")}`;
  const part = backward ? `, of which ${duration(backward)} is the backward` : "";
  byId("headline").textContent = executables[0].text
    ? "This program runs on a GPU, where torch.profiler can time it."
    : `${counts}${seconds ? ` take ${duration(seconds)}${part}` : ""}. ${note}`;
}

/** Name the line that takes longest, and its slowest kernel. If there is one line, that leads. */
function showHotSpot() {
  const { times, seconds, kernels: timed } = state.recording;
  const [hot] = times;
  byId("hot-spot").hidden = !hot;
  if (!hot) return;
  const kernel = timed.find(({ lines }) => lines[0] === hot.line);
  const goesTo = (part) => `${percent(part.seconds / seconds)} of the time goes to`;
  const calls = count(kernel.steps.length, "call");
  const [heading, code, rest] = times.length > 1
    ? [`${goesTo(hot)} ${place(hot.source)} `, hot.source.text,
       `${goesTo(kernel)} ${calls} of its slowest kernel, ${kernelName(kernel)}`]
    : [`${goesTo(kernel)} ${calls} of `, kernelName(kernel),
       `The only line with any time is ${place(hot.source)}.`];
  const parts = [element("b", heading), element("code", code), element("small", rest)];
  byId("hot-spot").replaceChildren(...parts);
}

const chooseHotSpot = () => choose(state.recording.times.slice(0, 1).map(({ line }) => line));

function showRecording() {
  state.recording = data.compiled[byId("recording").value];
  state.steps = [];
  for (const program of state.recording.executables) {
    program.first = state.steps.length;
    for (const step of program.steps) state.steps.push({ ...step, program });
  }
  const facts = state.recording.apart.map(({ text, source }) => {
    return source ? `${text}, at ${place(source)}` : text;
  });
  byId("apart").textContent = facts.length ? `It differs in that ${facts.join("; ")}.` : "";
  showHotSpot();
  showHeadline();
  showSource();
  showKernels();
  showGraph();
  showGuards();
  chooseHotSpot();
}

function showEvents() {
  const add = (heading, { why, source = null, advice, line }) => {
    const item = byId("events").appendChild(element("li"));
    item.append(element("b", heading), element("span", why));
    if (source) item.append(element("code", `${place(source)}  ${source.text}`));
    if (advice) item.append(element("div", advice));
    if (source) link(item, () => choose([line]));
  };
  for (const refusal of data.refusals) {
    const { calls } = refusal;
    add(calls ? `${count(calls, "call")} ran eagerly: ` : "Further calls run eagerly: ", refusal);
  }
  if (data.size_obstacle) {
    add("Sizes that keep changing cannot share compiled code: ", data.size_obstacle);
  }
  for (const miss of data.misses) add(`${count(miss.calls, "call")} missed: `, miss);
  byId("events-pane").hidden = !byId("events").children.length;
}

function showRegions() {
  const add = (heading, className, text, notes, action) => {
    const item = byId("regions").appendChild(element("li"));
    item.append(element("b", heading, className), element("span", text));
    item.append(...notes.filter(Boolean).map((note) => element("div", note)));
    link(item, action);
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
    add(`${percent(share)} `, "", `${place(source)}  ${source.text}`, notes, () => choose([line]));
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
  byId("verdict").textContent = data.verdict;
  showEvents();
  showRegions();
  if (!data.compiled.length) {
    document.body.classList.add("nothing-compiled");
    showSource();
    choose(linesOf(data.refusals[0]?.line ?? null));
    return;
  }
  const options = data.compiled.map(({ title }, at) => new Option(title, at));
  if (data.omitted) {
    options.push(Object.assign(new Option(`and ${number(data.omitted)} more`), { disabled: true }));
  }
  byId("recording").replaceChildren(...options);
  byId("recording").value = data.opened;
  byId("recording").addEventListener("change", showRecording);
  byId("slowest").addEventListener("change", showKernels);
  byId("graph-filter").addEventListener("input", showGraph);
  byId("guards-filter").addEventListener("input", showGuards);
  byId("arena").addEventListener("click", pickInArena);
  link(byId("hot-spot"), chooseHotSpot);
  new ResizeObserver(drawArena).observe(byId("arena"));
  showRecording();
}

start();
