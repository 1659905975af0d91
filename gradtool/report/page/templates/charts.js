"use strict";
// Draws the line charts and the heat map. All of them show the same range of steps.

const { unit, focus: focusStep, marks, lineCharts, heat } = JSON.parse(document.getElementById("charts").textContent);
const SIZE = 1000; // of each plot's viewBox
const MOST_DOTS = 80; // a line with more points in view is drawn without dots
const MOST_READOUT_LINES = 8;
const SNAP_PIXELS = { mouse: 4, touch: 12, pen: 8 };
const NEAR_STEPS = 20; // on each side, when zooming to a mark

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const extentOf = (values) => values.reduce(([low, high], value) => [Math.min(low, value), Math.max(high, value)], [Infinity, -Infinity]);

const wholeRun = extentOf([
  ...lineCharts.flatMap((chart) => chart.lines.flatMap((line) => [line.x[0], line.x.at(-1)])),
  ...lineCharts.flatMap((chart) => chart.bands.flatMap((band) => band.spans.flat())),
  ...(heat ? [heat.columnSteps[0], heat.columnEnds.at(-1)] : []),
  ...marks.map((mark) => mark.step),
]);
let [first, last] = wholeRun;
let chosenStep = marks[0]?.step; // the buttons zoom in on it

const margin = () => Math.max(0.5, (last - first) / 100);
const xOf = (step) => (SIZE * (step - first + margin())) / (last - first + 2 * margin());
const stepOf = (share) => first - margin() + share * (last - first + 2 * margin());
const isInView = (step) => step >= first && step <= last;

// The index of the first of the sorted values that is at least `target`.
function firstAtLeast(values, target) {
  let [low, high] = [0, values.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (values[middle] < target) low = middle + 1;
    else high = middle;
  }
  return low;
}

function nearestIndex(values, target) {
  const at = Math.min(firstAtLeast(values, target), values.length - 1);
  return at && target - values[at - 1] < values[at] - target ? at - 1 : at;
}

function formatted(value, digits = 4) {
  const rounded = Number(value.toPrecision(digits));
  const isPlain = !rounded || (Math.abs(rounded) >= 1e-3 && Math.abs(rounded) < 1e6);
  return isPlain ? String(rounded) : rounded.toExponential().replace("e+", "e");
}

// At most `most` multiples of 1, 2 or 5 times a power of ten, at least `least` apart.
function roundTicks(low, high, most, least = 0) {
  const wanted = Math.max(high / most - low / most, least);
  const power = 10 ** Math.floor(Math.log10(wanted));
  const gap = [1, 2, 5, 10].map((factor) => factor * power).find((gap) => gap >= wanted);
  const start = Math.ceil(low / gap);
  return Array.from({ length: most + 1 }, (_, at) => (start + at) * gap).filter((tick) => tick <= high);
}

// The y axis that fits these values: where a value lies, and the ticks.
function yAxisFor(values, scale, mostTicks) {
  let [low, high] = extentOf(scale === "zero" ? [0, ...values] : values);
  const isLog = low > 0 && high > low * (scale === "log" ? 1 : 100);
  if (low === high) [low, high] = low ? extentOf([low * 0.9, low * 1.1]) : [0, 1];
  const place = isLog ? Math.log10 : (value) => value / 2; // halved, so that the span cannot overflow
  const yOf = (value) => SIZE * (0.96 - (0.92 * (place(value) - place(low))) / (place(high) - place(low)));
  let ticks = isLog ? roundTicks(place(low), place(high), mostTicks, 1).map((power) => 10 ** power) : [];
  if (isLog && ticks.length < 3 && high > 10 * low) {
    const decade = 10 ** Math.floor(place(low));
    ticks = [1, 3, 10, 30, 100, 300, 1000].map((factor) => factor * decade).filter((tick) => tick >= low && tick <= high);
  }
  return { yOf, ticks: ticks.length > 1 ? ticks : roundTicks(low, high, mostTicks) };
}

function svgPath(className, data) {
  const path = document.createElementNS("http://www.w3.org/2000/svg", "path");
  path.setAttribute("class", className);
  path.setAttribute("d", data);
  return path;
}

function placed(text, side, position, className = "") {
  const label = Object.assign(document.createElement("span"), { textContent: text, className });
  label.style[side] = `${(100 * position) / SIZE}%`;
  return label;
}

// Draws the paths over a grid of whole steps, with the verdict's line and the findings' marks.
function drawPlot(figure, paths, mostTicks) {
  const ticks = roundTicks(first, last, String(last).length > 5 ? mostTicks - 2 : mostTicks, 1);
  const vertical = (step) => `M${xOf(step)},0V${SIZE}`;
  const focusLine = focusStep !== null && isInView(focusStep) ? ["halo", "focus"].map((style) => svgPath(style, vertical(focusStep))) : [];
  figure.querySelector("svg").replaceChildren(svgPath("grid", ticks.map(vertical).join("")), ...paths, ...focusLine);
  figure.querySelector(".x-axis").replaceChildren(...ticks.map((step) => placed(step, "left", xOf(step), xOf(step) > 0.93 * SIZE ? "at-edge" : "")));
  const plot = figure.querySelector(".plot");
  const places = marks.filter(({ step }) => step !== focusStep && isInView(step)).map(({ step }) => Math.round(xOf(step)));
  plot.querySelectorAll(".mark").forEach((mark) => mark.remove());
  plot.append(...[...new Set(places)].map((x) => placed("", "left", x, "mark")));
}

function drawLineChart(figure, chart) {
  // Each line's points in view, and one more on each side so that it reaches the edges.
  const lines = chart.lines.map((line) => {
    const [start, stop] = [Math.max(firstAtLeast(line.x, first) - 1, 0), firstAtLeast(line.x, last + 1) + 1];
    const points = line.x.slice(start, stop).map((step, at) => [step, line.y[start + at]]);
    return { style: line.style, points: chart.scale === "log" ? points.filter(([, value]) => value > 0) : points };
  });
  const points = lines.flatMap((line) => line.points);
  const inView = points.filter(([step]) => isInView(step));
  const values = (inView.length ? inView : points).map(([, value]) => Math.min(value, chart.ceiling ?? Infinity));
  const { yOf, ticks } = values.length ? yAxisFor(values, chart.scale, chart.isTall ? 6 : 4) : { ticks: [] };
  const paths = [svgPath("grid", ticks.map((tick) => `M0,${yOf(tick)}H${SIZE}`).join(""))];
  for (const { style, spans } of chart.bands) {
    const bottom = style.includes("bar") ? SIZE / 50 : SIZE;
    const boxes = spans.map(([from, to]) => `M${xOf(from - 0.5)},0H${xOf(to + 0.5)}V${bottom}H${xOf(from - 0.5)}Z`);
    paths.push(svgPath(`band ${style}`, boxes.join("")));
  }
  for (const { style, points } of lines.filter((line) => line.points.length)) {
    // A point beyond the edge may be far off the scale, or have no logarithm.
    const places = points.map(([step, value]) => `${xOf(step).toFixed(2)},${clamp(yOf(value) || SIZE, -1e6, 1e6).toFixed(1)}`);
    paths.push(svgPath(`line ${style}`, `M${places.join("L")}`));
    if (places.length * lines.length <= MOST_DOTS || places.length === 1) {
      paths.push(svgPath(`dots ${style}`, places.map((place) => `M${place}h0`).join("")));
    }
  }
  drawPlot(figure, paths, 7);
  figure.querySelector(".y-axis").replaceChildren(...ticks.map((tick) => placed(formatted(tick, 8), "top", yOf(tick))));
}

// The values of the lines at the logged step nearest to `step`, the highest first.
function lineReadout(chart, step) {
  const bands = chart.bands.flatMap(({ name, gap, spans }) =>
    spans
      .filter(([from, to]) => step > from - gap / 2 && step <= to + gap / 2)
      .map(([from, to]) => ({ name, step: Math.min(from + gap * Math.round((step - from) / gap), to) })),
  );
  const points = chart.lines.map((line) => {
    const at = nearestIndex(line.x, step);
    return { line, step: line.x[at], value: line.y[at] };
  });
  const [shown = Math.round(step)] = [...points, ...bands].map((point) => point.step).sort((a, b) => Math.abs(a - step) - Math.abs(b - step));
  // A thinned line may lack that step, and then gives its nearest.
  const values = points
    .filter(({ line, step }) => step === shown || (line.isThinned && line.x[0] < shown && shown < line.x.at(-1)))
    .sort((a, b) => b.value - a.value)
    .map(({ line, step, value }) => `${line.name}: ${formatted(value, 6)}${step === shown ? "" : ` at ${step}`}`);
  const found = marks.filter((mark) => mark.step === shown).map((mark) => mark.text);
  return [shown, ...found, ...bands.map((band) => band.name), ...values];
}

// Each column's left and right edge. A column reaches halfway to its neighbours, unless they are unusually far
// away: a late dump must not colour the steps long before it.
function columnEdgesOf({ columnSteps: starts, columnEnds: ends }) {
  const gaps = starts.slice(1).map((step, at) => step - ends[at]);
  const usual = [...gaps].sort((a, b) => a - b)[(gaps.length - 1) >> 1] ?? 1;
  const reach = (gap = usual) => Math.max(1, Math.min(gap, usual, (wholeRun[1] - wholeRun[0]) / 20)) / 2;
  return starts.map((step, at) => [step - reach(gaps[at - 1]), ends[at] + reach(gaps[at])]);
}
const columnEdges = heat && columnEdgesOf(heat);

function drawHeatMap(figure) {
  const [height, boxes] = [SIZE / heat.rows.length, heat.key.map(() => [])];
  heat.shades.forEach((shades, row) => {
    for (let start = 0, stop = 1; start < shades.length; stop++) {
      if (shades[stop] === shades[start] && columnEdges[stop][0] === columnEdges[stop - 1][1]) continue;
      const [left, right] = [columnEdges[start][0], columnEdges[stop - 1][1]].map((edge) => clamp(xOf(edge), 0, SIZE));
      // A single step of a long run stays wide enough to see.
      if (right > left) boxes[shades[start]].push(`M${left},${row * height}h${Math.max(right - left, 5)}V${(row + 1) * height}H${left}Z`);
      start = stop;
    }
  });
  const paths = heat.key.map(({ style }, at) => svgPath(`cells ${style}`, boxes[at].join("")));
  const isUsual = (path) => path.classList.contains("usual");
  drawPlot(figure, paths.sort((a, b) => isUsual(b) - isUsual(a)), 5);
}

function heatReadout(step, down) {
  const row = clamp(Math.floor(down * heat.rows.length), 0, heat.rows.length - 1);
  const distances = columnEdges.map(([left, right]) => Math.max(left - step, step - right));
  const column = distances.indexOf(Math.min(...distances));
  const [level, tensor] = [heat.levels[row][column], heat.tensors[row][column]];
  const median = heat.usual?.[tensor] ?? null;
  const ratio = median === null ? "" : `, ${formatted(10 ** (level - median), 3)}x its median`;
  const state = level === null ? heat.key[heat.shades[row][column]].name : `norm ${formatted(10 ** level, 3)}${ratio}`;
  return [heat.columnSteps[column] + heat.stepOffsets[row][column], heat.names[tensor], state];
}

const figures = lineCharts.map((chart, at) => ({
  figure: document.querySelectorAll(".line-chart")[at],
  draw: (figure) => drawLineChart(figure, chart),
  readout: (step) => lineReadout(chart, step),
}));
if (heat) figures.push({ figure: byId("heat"), draw: drawHeatMap, readout: heatReadout });

// Shows about `from` to `to`, in whole steps, moved to lie within the run.
function zoomTo(from, to) {
  const width = Math.min(Math.max(Math.round(to) - Math.round(from), 2), wholeRun[1] - wholeRun[0]);
  first = clamp(Math.round(from), wholeRun[0], wholeRun[1] - width);
  last = first + width;
  hidePointer();
  for (const { figure, draw } of figures) draw(figure);
  byId("in-view").textContent = `${unit}s ${first} to ${last}`;
  byId("earlier").disabled = first === wholeRun[0];
  byId("later").disabled = last === wholeRun[1];
  byId("zoom-out").disabled = byId("zoom-all").disabled = first === wholeRun[0] && last === wholeRun[1];
}

function zoomBy(factor) {
  const [center, half] = [isInView(chosenStep) ? chosenStep : (first + last) / 2, (factor * (last - first)) / 2];
  zoomTo(center - half, center + half);
}

// The reach is counted in logged steps, which may be far apart.
function zoomToFirstMark() {
  chosenStep = marks[0].step;
  const steps = lineCharts[0]?.lines[0]?.x ?? heat?.columnSteps ?? [chosenStep];
  const at = nearestIndex(steps, chosenStep);
  const gap = Math.abs((steps[at - 1] ?? steps[at + 1] ?? steps[at] + 1) - steps[at]);
  zoomTo(chosenStep - NEAR_STEPS * gap, chosenStep + NEAR_STEPS * gap);
}

function showCursor(from, to) {
  const { style } = byId("zoomed");
  style.setProperty("--cursor", "block");
  style.setProperty("--cursor-left", `${clamp(xOf(from), 0, SIZE) / 10}%`);
  style.setProperty("--cursor-width", `${(xOf(to) - xOf(from)) / 10}%`);
}

function hidePointer() {
  byId("zoomed").style.removeProperty("--cursor");
  byId("readout").hidden = true;
}

function showReadout([step, ...lines], event) {
  const more = lines.length - MOST_READOUT_LINES;
  const box = byId("readout");
  box.textContent = [`${unit} ${step}`, ...lines.slice(0, MOST_READOUT_LINES), ...(more > 0 ? [`and ${more} more`] : [])].join("\n");
  box.hidden = false;
  // Above the pointer, where no finger covers it.
  box.style.left = `${scrollX + clamp(event.clientX - box.offsetWidth / 2, 4, document.documentElement.clientWidth - box.offsetWidth - 4)}px`;
  box.style.top = `${Math.max(event.pageY - box.offsetHeight - 20, scrollY)}px`;
  showCursor(step, step);
}

// A mouse zooms by dragging. A finger only reads values, so that a swipe still scrolls the page.
function listen({ figure, readout }) {
  const plot = figure.querySelector(".plot");
  let drag = null;
  const stepAt = (x) => {
    const box = plot.getBoundingClientRect();
    return clamp(stepOf((x - box.left) / box.width), first - 0.49, last + 0.49);
  };
  const isDragged = (event) => drag && Math.abs(event.clientX - drag.clientX) > 5;
  const draggedSteps = (event) => extentOf([stepAt(drag.clientX), stepAt(event.clientX)]);
  const point = (event) => {
    if (isDragged(event)) return showCursor(...draggedSteps(event));
    const [box, step] = [plot.getBoundingClientRect(), stepAt(event.clientX)];
    const reach = ((SNAP_PIXELS[event.pointerType] ?? 4) * (last - first)) / box.width;
    const near = marks.find((mark) => Math.abs(mark.step - step) <= reach);
    showReadout(readout(near?.step ?? step, (event.clientY - box.top) / box.height), event);
  };
  plot.onpointermove = point;
  plot.onpointerdown = (event) => {
    if (event.pointerType === "mouse" && event.button === 0) {
      drag = event;
      plot.setPointerCapture(event.pointerId);
    }
    point(event);
  };
  plot.onpointerup = (event) => {
    if (isDragged(event)) zoomTo(...draggedSteps(event));
    else chosenStep = Math.round(stepAt(event.clientX));
    drag = null;
  };
  plot.onpointercancel = hidePointer;
  plot.onpointerleave = (event) => event.pointerType === "mouse" && hidePointer();
  plot.ondblclick = () => zoomTo(...wholeRun);
}

if (figures.length) {
  figures.forEach(listen);
  document.addEventListener("pointerdown", hidePointer, true);
  byId("zoom-all").onclick = () => zoomTo(...wholeRun);
  byId("zoom-in").onclick = () => zoomBy(1 / 3);
  byId("zoom-out").onclick = () => zoomBy(3);
  byId("earlier").onclick = () => zoomTo(first - (last - first) / 2, last - (last - first) / 2);
  byId("later").onclick = () => zoomTo(first + (last - first) / 2, last + (last - first) / 2);
  byId("zoom-mark")?.addEventListener("click", zoomToFirstMark);
  zoomTo(...wholeRun);
}
// Paper cannot be unfolded. Thousands of tensors stay folded.
addEventListener("beforeprint", () => document.querySelectorAll("details:not(.tensors)").forEach((folded) => (folded.open = true)));
document.body.dataset.drawn = "";
