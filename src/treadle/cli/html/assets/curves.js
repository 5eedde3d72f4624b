// The figure of one metric: a line for each run, and marks for what happened to it.

const LEAST_POINTS_FOR_A_TREND = 200;
const LEAST_RUNS_TO_CUT = 5;
const MOST_RUNS_LISTED = 12;
/** How many pixels the pointer may be off. */
const REACH = 5;
/** With Plotly's name for each, and its height in the chart. */
const MARKS = {
  resumed: { sign: "▼", symbol: "triangle-down", height: 0.98 },
  decision: { sign: "◆", symbol: "diamond", height: 0.91 },
  rollback: { sign: "◀", symbol: "triangle-left", height: 0.91 },
  "not finite": { sign: "×", symbol: "x-thin-open", height: 0.84 },
  skipped: { sign: "▲", symbol: "triangle-up", height: 0.02 },
};

class CurvesFigure {
  constructor(node, metric) {
    this.title = metric;
    this.frame = new Frame(node, 54, 12);
    this.lines = shownRuns().flatMap((run) => {
      const curve = run.curves.find(({ name, layer }) => name === metric && !layer);
      return curve ? this.lineOf(run, curve) : [];
    });
    this.log = view.log && this.lines.some(({ values }) => values.some((value) => value > 0));
    this.ceiling = this.ceilingOf();
    this.range = this.rangeOf();
    this.frame = new Frame(node, this.labelWidth(), 12);
    const above = this.lines.filter(({ values }) => values.some((value) => value > this.ceiling));
    const below = this.lines.filter(({ values }) => this.log && values.some((value) => value <= 0));
    // The best run comes last, and so lies on top.
    const lines = this.lines.toReversed();
    this.traces = ["valueTrace", "trendTrace", "markTraces"].flatMap((kind) => lines.flatMap((line) => this[kind](line)));
    this.layout = {
      shapes: lines.flatMap(({ run }) => this.decisionShapes(run)),
      yaxis: {
        type: this.log ? "log" : "linear", range: this.range, gridcolor: themeColor("--grid"),
        zeroline: false, exponentformat: "e", minexponent: 4, minorloglabels: "complete", ticklabelstandoff: 4,
      },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false },
    };
    this.caption = [
      this.lines.some(({ places }) => places.length) ? "" : "The runs that are shown have no value at these steps.",
      above.length ? `The top is cut off in ${counted(above.length, "run")}. Log scale shows it.` : "",
      below.length ? `Log scale leaves out values of 0 or less in ${counted(below.length, "run")}.` : "",
      thinningNote(this.lines.map(({ curve }) => curve)),
    ].join(" ").trim();
  }

  lineOf(run, curve) {
    const span = spanOf(curve, this.frame.low, this.frame.high);
    // A point beyond the view would set the scale, so only a line that has no other gets one.
    const drawn = span[1] - span[0] > 1 ? span : [Math.max(0, span[0] - 1), Math.min(curve.kept, span[1] + 1)];
    const crosses = curve.x[0] <= this.frame.high && curve.x.at(-1) >= this.frame.low;
    const places = crosses ? outline(curve, drawn, Math.ceil(this.frame.width / 2)) : [];
    const values = places.map((at) => curve.y[at]).filter(Number.isFinite);
    return { run, curve, span, places, values, dense: span[1] - span[0] >= LEAST_POINTS_FOR_A_TREND && isNoisy(values) };
  }

  /** A few runs that blow up would flatten all the others. */
  ceilingOf() {
    if (this.log || this.lines.length < LEAST_RUNS_TO_CUT || !/(loss|grad_norm)$/.test(this.title)) return Infinity;
    const peaks = this.lines.map(({ values }) => Math.max(...values));
    const usual = Math.max(median(peaks), peaks[0]);
    return usual > 0 && peaks.some((peak) => peak > 4 * usual) ? 2 * usual : Infinity;
  }

  scaled(value) {
    return this.log ? Math.log10(value) : value;
  }

  rangeOf() {
    const values = this.lines.flatMap((line) => line.values).filter((value) => value <= this.ceiling);
    const all = values.map((value) => this.scaled(value)).filter(Number.isFinite);
    if (!all.length) return [0, 1];
    const [least, most] = [Math.min, Math.max].map((pick) => all.reduce((a, b) => pick(a, b)));
    const margin = 0.06 * (most - least) || 0.5 * (this.log ? 1 : Math.abs(most) || 1);
    return [least - margin, most + margin];
  }

  /** Values that lie close together have long labels, and one that is cut off reads as another number. */
  labelWidth() {
    const [least, most] = this.range.map((end) => (this.log ? 10 ** end : end));
    const size = Math.max(-least, most);
    const digits = clamp(Math.ceil(Math.log10(size / (most - least))) + 2 || 0, 2, 17);
    const others = size >= 1e4 || size < 1e-3 ? 5 : size < 1 ? 1 - Math.floor(Math.log10(size)) : 1;
    return Math.max(54, 6 + 7 * (digits + others + (least < 0)));
  }

  /** A value's pixel. One that is not finite lies at its mark. */
  y(value) {
    const [{ top, bottom }, [least, most]] = [this.frame, this.range];
    const share = Number.isFinite(value) ? (this.scaled(value) - least) / (most - least) : MARKS["not finite"].height;
    return bottom - clamp(share || 0, 0, 1) * (bottom - top);
  }

  // Drawing

  style(run, width) {
    const dash = run.dash === "none" ? "solid" : run.dash.replace(/\d+/g, "$&px");
    const crowded = this.lines.length > 4;
    return { color: themeColor(run.color), dash, width: crowded && run === winner() ? 3 : width - 0.4 * crowded };
  }

  /** What a line has that stands for its run in a saved picture. */
  boldTrace(run) {
    const opacity = this.lines.findIndex((line) => line.run === run) < COLORS ? 1 : 0.45;
    return { name: literal(run.name), showlegend: true, legendrank: runs.indexOf(run), opacity, line: this.style(run, 1.8) };
  }

  valueTrace({ run, curve, places, dense }) {
    const faint = { showlegend: false, opacity: Math.min(0.42, 0.55 / Math.sqrt(this.lines.length)), line: { color: themeColor(run.color), width: 1 } };
    const few = places.length < 3 || this.lines.every((line) => line.places.length <= Math.min(60, 150 / this.lines.length));
    return {
      meta: "values", mode: few ? "lines+markers" : "lines", marker: { size: 5 },
      x: places.map((at) => curve.x[at]),
      y: places.map((at) => (Number.isFinite(this.scaled(curve.y[at])) ? curve.y[at] : null)),
      ...(dense ? faint : this.boldTrace(run)),
    };
  }

  trendTrace({ run, curve, span, dense }) {
    const count = Math.min(this.frame.width / 4, (span[1] - span[0]) / 9);
    return dense ? { meta: "trend", mode: "lines", ...trend(curve, span, count), ...this.boldTrace(run) } : [];
  }

  markTraces({ run, curve, places }) {
    const gaps = places.filter((at) => !Number.isFinite(curve.y[at]));
    const events = [...run.events, ...gaps.map((at) => ({ kind: "not finite", step: curve.x[at] }))];
    const color = themeColor(run.color);
    return [...Map.groupBy(events, ({ kind }) => kind)].map(([kind, own]) => ({
      meta: kind, mode: "markers", yaxis: "y2", showlegend: false,
      x: own.map(({ step }) => step), y: own.map(() => MARKS[kind].height),
      marker: { symbol: MARKS[kind].symbol, size: 8, color },
    }));
  }

  /** A line at each decision, or a band over the steps that it skips, unless they would hide the curves. */
  decisionShapes(run) {
    const decisions = decisionsOf(run);
    return decisions.length * this.lines.length > 40 ? [] : decisions.map(({ step, last }) => ({
      type: "rect", x0: step, x1: last, yref: "paper", y0: 0, y1: 1, layer: "below", opacity: 0.25,
      fillcolor: themeColor(run.color), line: { color: themeColor(run.color), width: 1 },
    }));
  }

  // Reading

  /** The place of the line's point in view that is nearest to a step. */
  nearest({ curve: { x }, span: [first, end] }, step) {
    const after = clamp(placeOf(x, step), first, end - 1);
    return after > first && step - x[after - 1] < x[after] - step ? after - 1 : after;
  }

  /** Which of a line's points the pointer means, and how far it is from the line. */
  aim(line, x, y) {
    const { curve } = line;
    const { frame } = this;
    const away = (at) => Math.hypot(frame.x(curve.x[at]) - x, this.y(curve.y[at]) - y);
    const near = spanOf(curve, Math.max(frame.low, frame.stepAt(x - REACH)), Math.min(frame.high, frame.stepAt(x + REACH)));
    let at = this.nearest(line, frame.stepAt(x));
    if (near[1] - near[0] < 2) return { line, at, distance: Math.min(away(at), this.awayFromSegment(curve, x, y)) };
    // Many steps share these pixels. Off the bulk of them, the pointer means the one that sticks out.
    const { least = at, most = at, gap } = extremes(curve, near);
    const bulk = this.y(median(curve.y.subarray(...near)));
    const isSpike = (place) => Math.abs(this.y(curve.y[place]) - bulk) > frame.bottom / 3 && Math.abs(frame.x(curve.x[place]) - x) < 2;
    if (Math.abs(y - bulk) > REACH) at = y < bulk ? most : least;
    else at = [most, least].find(isSpike) ?? at;
    const outside = Math.max(0, this.y(curve.y[most]) - y, y - this.y(curve.y[least]));
    if (gap !== undefined && away(gap) < 2 * REACH) return { line, at: gap, distance: 0 };
    return { line, at, distance: outside + Math.min(REACH, away(at) / 4, Math.abs(y - bulk) / 4) };
  }

  awayFromSegment(curve, x, y) {
    const after = placeOf(curve.x, this.frame.stepAt(x));
    if (after === 0 || after === curve.kept) return Infinity;
    const [[x0, y0], [x1, y1]] = [after - 1, after].map((at) => [this.frame.x(curve.x[at]), this.y(curve.y[at])]);
    return Math.abs(y0 + ((y1 - y0) * (x - x0)) / (x1 - x0) - y);
  }

  readable() {
    return this.lines.filter(({ span }) => span[0] < span[1]);
  }

  readAt(x, y) {
    const [best] = this.readable().map((line) => this.aim(line, x, y)).sort((a, b) => a.distance - b.distance);
    return best && this.reading(best.line, best.at);
  }

  readStep(step, like) {
    const line = this.readable().find(({ run }) => run === like?.run) ?? this.readable()[0];
    return line && this.reading(line, this.nearest(line, step));
  }

  /** Across, it goes by the points that are drawn, so it reaches every spike in few presses. */
  readNext({ run, step, at }, across, down) {
    const lines = this.readable();
    const index = lines.findIndex((line) => line.run === run);
    if (down) return this.readStep(step, lines.at((index + down) % lines.length));
    const { places, span } = lines[index];
    const ahead = places.filter((place) => place >= span[0] && place < span[1] && (place - at) * across > 0);
    if (across < 0) ahead.reverse();
    return ahead.length > 0 && this.reading(lines[index], ahead.slice(0, Math.abs(across)).at(-1));
  }

  reading(line, at) {
    const { frame } = this;
    const { run, curve, places } = line;
    const [step, color] = [curve.x[at], `var(${run.color})`];
    const finite = places.filter((place) => Number.isFinite(curve.y[place]));
    const points = finite.map((place) => [frame.x(curve.x[place]), this.y(curve.y[place])]).join(" ");
    const marks = [
      svg("line", { class: "rule", x1: frame.x(step), x2: frame.x(step), y1: frame.top, y2: frame.bottom }),
      this.lines.length > 1 ? svg("polyline", { points, stroke: color, "stroke-dasharray": run.dash, "stroke-width": line.dense ? 1 : 3 }) : "",
      svg("circle", { cx: frame.x(step), cy: this.y(curve.y[at]), r: 4.5, fill: color }),
    ];
    const lines = [div("title", `${this.title} at step ${whole(step)}`), ...this.valuesAt(line, at), ...this.eventsAt(step)];
    return { run, step, at, top: 0, marks, lines };
  }

  /** Every run that has this step, from the top down. Of many, only the one that is read. */
  valuesAt(chosen, at) {
    const step = chosen.curve.x[at];
    const found = this.lines.flatMap((line) => {
      const place = line === chosen ? at : placeOf(line.curve.x, step);
      return line.curve.x[place] === step ? { run: line.run, value: line.curve.y[place] } : [];
    }).sort((a, b) => Number.isNaN(b.value) - Number.isNaN(a.value) || b.value - a.value);
    const row = ({ run, value }) => div(run === chosen.run ? "row chosen" : "row", runLabel(run), span("value", rounded(value, 6)));
    if (found.length <= MOST_RUNS_LISTED) return found.map(row);
    const value = chosen.curve.y[at];
    const [lower, higher] = [-1, 1].map((sign) => found.filter((each) => Math.sign(each.value - value) === sign).length);
    return [row({ run: chosen.run, value }), note(`Other runs here: ${lower} lower, ${higher} higher.`)];
  }

  eventsAt(step) {
    const reach = this.frame.stepAt(REACH) - this.frame.stepAt(0);
    const isNear = (event) => event.step - reach <= step && step <= event.last + reach;
    const said = this.lines.flatMap(({ run }) => run.events.filter(isNear).slice(0, 3).map(({ text }) => `${run.name}: ${text}`));
    return said.slice(0, 6).map((text) => note(text));
  }
}

function thinningNote(curves) {
  const share = curves.reduce((least, { kept, total }) => Math.min(least, kept / total), 1);
  return share < 1 ? `The page keeps ${rounded(100 * share, 2)}% of the points, and the extremes.` : "";
}

/** The charts of the metrics that `belongs` picks, with the one that ranks the runs first. */
function curveSection(id, title, open, belongs, introduction = "") {
  const names = new Set(runs.flatMap((run) => run.curves.flatMap(({ name, layer }) => (layer ? [] : name))));
  const order = (name) => (name === goal?.metric ? 0 : name.endsWith("/loss") ? 1 : name.startsWith("train/") ? 3 : 2);
  const cards = [...names].filter(belongs).sort((a, b) => order(a) - order(b))
    .map((name) => new Chart(name, (node) => new CurvesFigure(node, name)).card);
  return cards.length ? section(id, title, open, introduction, div("grid", ...cards)) : "";
}
