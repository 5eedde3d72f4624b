// Drawing with Plotly. Charts share one range of steps, and are drawn only while on the screen.
"use strict";

const view = { range: null, log: false, hidden: new Set() };
const STRETCHES = 500;
const CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  doubleClick: "autosize",
  modeBarButtons: [["zoom2d", "pan2d", "toImage"]],
};

const painters = new Map();
const onScreen = new Set();
const stale = new Set();
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting) onScreen.add(target);
    else onScreen.delete(target);
  }
  paintStale();
}, { rootMargin: "200px" });

/** Make `node` a chart. `painter` returns its traces and its own part of the layout. */
function chart(node, painter) {
  painters.set(node, painter);
  stale.add(node);
  watcher.observe(node);
  return node;
}

function repaint(nodes = painters.keys()) {
  for (const node of nodes) stale.add(node);
  paintStale();
}

function paintStale() {
  const node = [...onScreen].find((each) => stale.has(each));
  if (!node) return;
  stale.delete(node);
  // One at a time, so that the page shows each as it comes and can be scrolled meanwhile.
  setTimeout(paintStale);
  const [traces, layout] = painters.get(node)();
  const fresh = !node.data;
  Plotly.react(node, traces, { ...commonLayout(), ...layout }, CONFIG);
  if (fresh) node.on("plotly_relayout", followZoom);
}

function followZoom(change) {
  if (change["xaxis.autorange"]) view.range = null;
  else if ("xaxis.range[0]" in change && "xaxis.range[1]" in change) {
    view.range = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
  } else return;
  // Plotly is still finishing the gesture.
  setTimeout(repaint);
}

function commonLayout() {
  return {
    margin: { l: 46, r: 8, t: 8, b: 24 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#5d6877" },
    showlegend: false,
    hoverlabel: { namelength: -1 },
    xaxis: {
      ...(view.range ? { range: [...view.range] } : { autorange: true }),
      showgrid: false, zeroline: false, linecolor: "#d3d9e0", hoverformat: ",d",
    },
  };
}

/** Plotly reads some HTML in every label, and `%{` in some. */
function literal(text) {
  return text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
}

/** The points in view and one on each side, thinned to each stretch's extremes and first gap. */
function inView({ x, y }) {
  const [low, high] = view.range ?? [-Infinity, Infinity];
  const first = Math.max(0, x.findLastIndex((step) => step < low));
  const beyond = x.findIndex((step) => step > high);
  const last = beyond < 0 ? x.length - 1 : beyond;
  const width = Math.ceil((last - first + 1) / STRETCHES);
  const kept = new Set([first, last]);
  for (let start = first; start <= last; start += width) {
    let least, most, gap;
    for (let at = start; at < start + width && at <= last; at++) {
      if (y[at] === null) gap ??= at;
      else {
        if (least === undefined || y[at] < y[least]) least = at;
        if (most === undefined || y[at] > y[most]) most = at;
      }
    }
    for (const at of [least, most, gap]) if (at !== undefined) kept.add(at);
  }
  const places = [...kept].sort((a, b) => a - b);
  return { x: places.map((at) => x[at]), y: places.map((at) => y[at]) };
}

/** Marks along the top or the bottom of a chart, whatever its values. */
function marks(run, steps, what, height, symbol) {
  return {
    x: steps, y: steps.map(() => height), yaxis: "y2", mode: "markers", meta: what,
    marker: { symbol, size: 8, color: run.color }, name: literal(run.name),
    hovertemplate: `${what} at step %{x:,d}`,
  };
}

function curveTraces(run, curve) {
  const points = inView(curve);
  const trend = curve.trend && inView(curve.trend);
  const smoothed = trend && trend.x.length >= 12;
  const line = { color: run.color, width: 1.8 };
  const values = {
    ...points, meta: "values", name: literal(run.name), opacity: smoothed ? 0.35 : 1,
    mode: points.x.length <= 60 ? "lines+markers" : "lines", marker: { size: 4 },
    line: { ...line, width: smoothed ? 1 : 1.5 }, hovertemplate: "%{y:.6~g} at step %{x:,d}",
  };
  return [
    values,
    ...(smoothed ? [{ ...trend, meta: "trend", mode: "lines", line, hoverinfo: "skip" }] : []),
    marks(run, run.resumed.steps, "resumed", 0.98, "triangle-down"),
    marks(run, run.skipped.steps, "skipped", 0.02, "triangle-up"),
    marks(run, curve.gaps, "not finite", 0.92, "x-thin-open"),
  ].filter((trace) => trace.x.length);
}

/** One metric. `members` pairs each run that has it with its curve. */
function curvesFigure(members) {
  const shown = members.filter(([run]) => !view.hidden.has(run));
  const traces = shown.flatMap(([run, curve]) => curveTraces(run, curve));
  const values = traces.flatMap(({ meta, y }) => (meta === "values" ? y : []));
  const log = view.log && values.some((value) => value > 0);
  // Plotly pads a constant by 1 each way, which makes a learning rate look like 0.
  const flat = !log && values[0] && values.every((value) => value === values[0]);
  const around = [-0.5, 0.5].map((share) => values[0] + share * Math.abs(values[0]));
  // Many lines would hide the curve, and each restart has a mark as well.
  const few = shown.filter(([run]) => run.resumed.count <= 20);
  const shapes = few.flatMap(([run]) => run.resumed.steps.map((step) => ({
    type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, layer: "below",
    line: { color: run.color, width: 1, dash: "dot" },
  })));
  return [traces, {
    shapes,
    hovermode: "x",
    yaxis: {
      ...(flat ? { range: around } : { autorange: true }),
      type: log ? "log" : "linear", fixedrange: true, automargin: true,
      gridcolor: "#eef0f3", zeroline: false, exponentformat: "e", minorloglabels: "complete",
      ticklabelstandoff: 4,
    },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
  }];
}

/** One diagnostic of every layer. Layers differ by orders of magnitude, so colour is a log. */
function layersFigure(grid) {
  const rows = grid.layers.map((_, row) => row);
  const labels = grid.layers.map(literal);
  const every = Math.ceil(rows.length / 40);
  const ticks = rows.filter((row) => row % every === 0);
  const trace = {
    type: "heatmap", x: grid.x, y: rows, customdata: grid.z, hoverongaps: false,
    z: grid.z.map((row) => row.map((value) => (value > 0 ? Math.log10(value) : null))),
    text: grid.z.map((row, at) => row.map(() => labels[at])),
    colorscale: "Viridis", colorbar: { thickness: 10, outlinewidth: 0, title: { text: "log₁₀" } },
    hovertemplate: "%{text}<br>%{customdata:.4~g} at step %{x:,d}<extra></extra>",
  };
  const yaxis = {
    tickvals: ticks, ticktext: ticks.map((row) => labels[row]), ticks: "", ticklabelstandoff: 4,
    autorange: "reversed", automargin: true, fixedrange: true, showgrid: false, zeroline: false,
  };
  return [[trace], { yaxis }];
}
