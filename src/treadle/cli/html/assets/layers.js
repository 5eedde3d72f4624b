// The map of one diagnostic: a row per layer, and a column per stretch of the steps in view.

const MOST_LABELS = 40;

/** A value that is not finite outranks all others. */
function peakOf(curve, span) {
  const { most, gap } = extremes(curve, span);
  return gap ?? most;
}

/** Each gives a layer's key, by which the least comes first. */
const LAYER_ORDERS = {
  "By name": null,
  "Highest peak first": (curve, span) => {
    const peak = curve.y[peakOf(curve, span)];
    return Number.isNaN(peak) ? -Infinity : -(peak ?? -Infinity);
  },
  "Lowest median first": (curve, span) => median(curve.y.subarray(...span)) ?? Infinity,
};

class LayersFigure {
  constructor(node, run, diagnostic, order) {
    const all = run?.curves.filter(({ name, layer }) => layer && name === diagnostic) ?? [];
    this.title = `${diagnostic} by layer, in ${run?.name ?? "no run"}`;
    this.curves = this.ordered(all, LAYER_ORDERS[order]);
    node.style.height = `${clamp(34 + 18 * this.curves.length, 160, 34 + 16 * MOST_LABELS)}px`;
    const longest = Math.max(4, ...this.curves.map(({ layer }) => layer.length));
    const letters = Math.min(longest, Math.floor(node.clientWidth / 22));
    this.frame = new Frame(node, 12 + 6.5 * letters, 68);
    this.edges = this.columnEdges();
    this.cells = this.curves.map((curve) => this.edges.slice(1).map((edge, column) => {
      const span = [this.edges[column], edge].map((step) => placeOf(curve.x, step));
      const at = peakOf(curve, span);
      return at === undefined ? null : { span, step: curve.x[at], value: curve.y[at] };
    }));
    this.traces = this.cells.flat().some(Boolean) ? [this.heatmap(), this.crosses()] : [];
    this.layout = { yaxis: this.axis(letters) };
    this.caption = [
      this.traces.length ? "A cell shows the peak of its steps, and a red × one that is not finite. Zoom in for single steps."
        : "The runs that are shown have no value at these steps.",
      this.curves.length < all.length ? `These are the first ${MOST_LABELS} of ${whole(all.length)} layers.` : "",
      thinningNote(this.curves),
    ].join(" ").trim();
  }

  /** A ranking is of the steps in view, and only as long as can be labelled. */
  ordered(curves, key) {
    if (!key) return curves.toSorted((a, b) => naturally(a.layer, b.layer));
    const keys = new Map(curves.map((curve) => [curve, key(curve, spanOf(curve, ...stepsInView()))]));
    return curves.toSorted((a, b) => keys.get(a) - keys.get(b) || 0).slice(0, MOST_LABELS);
  }

  /** Columns are a few pixels wide, and their edges lie halfway between steps that have values. */
  columnEdges() {
    const { low, high, width } = this.frame;
    const [curve] = this.curves.toSorted((a, b) => b.total - a.total);
    if (!curve) return [];
    const { x, kept, total } = curve;
    // Thinning leaves three points anywhere in each stretch, so a column must be as wide as one.
    const usual = kept < total ? (3 * (x.at(-1) - x[0])) / kept : median(x.subarray(1).map((step, at) => step - x[at]));
    const gap = Math.ceil(usual) || 1;
    const size = gap * Math.ceil((high - low) / gap / (width / 4));
    const origin = x[0] - (kept < total ? 0.5 : gap / 2);
    const first = origin + size * Math.floor((low - origin) / size);
    return Array.from({ length: Math.ceil((high - first) / size) + 1 }, (_, column) => first + column * size);
  }

  /** Layers differ by orders of magnitude, so colour is a logarithm. */
  heatmap() {
    const logs = this.cells.flat().map((cell) => Math.log10(cell?.value)).filter(Number.isFinite).sort((a, b) => a - b);
    const [zmin, zmax] = [logs[0] ?? 0, Math.max(logs.at(-1) ?? 0, (logs[0] ?? 0) + 0.01)];
    const shade = ({ value }) => (Number.isFinite(value) ? Math.max(zmin, Math.log10(Math.max(0, value))) : null);
    const tickvals = [0, 0.25, 0.5, 0.75, 1].map((share) => zmin + share * (zmax - zmin));
    return {
      type: "heatmap", x: this.edges, y0: 0, dy: 1, z: this.cells.map((row) => row.map((cell) => cell && shade(cell))),
      zmin, zmax, colorscale: "Viridis",
      colorbar: { thickness: 8, outlinewidth: 0, x: 1, xpad: 6, tickvals, ticktext: tickvals.map((z) => rounded(10 ** z, 2)) },
    };
  }

  crosses() {
    const found = this.cells.flatMap((cells, row) => cells.filter((cell) => cell && !Number.isFinite(cell.value)).map(({ step }) => [step, row]));
    const marker = { symbol: "x", size: 10, color: "#ef4444", line: { color: "#fff", width: 1 } };
    return { meta: "not finite", mode: "markers", x: found.map(([step]) => step), y: found.map(([, row]) => row), marker };
  }

  axis(letters) {
    const every = Math.ceil(this.curves.length / MOST_LABELS);
    const tickvals = [...this.curves.keys()].filter((row) => row % every === 0);
    const label = ({ layer }) => literal(layer.length > letters ? `…${layer.slice(1 - letters)}` : layer);
    return {
      range: [this.curves.length - 0.5, -0.5], tickvals, ticktext: tickvals.map((row) => label(this.curves[row])),
      ticks: "", ticklabelstandoff: 4, showgrid: false, zeroline: false,
    };
  }

  rowHeight() {
    return (this.frame.bottom - this.frame.top) / this.curves.length;
  }

  readAt(x, y) {
    const row = Math.floor((y - this.frame.top) / this.rowHeight());
    return this.reading(row, placeOf(this.edges, this.frame.stepAt(x)) - 1);
  }

  /** The columns of a row that have a value in view. */
  filled(row) {
    const { low, high } = this.frame;
    return (this.cells[row] ?? []).flatMap((cell, column) => (cell?.step >= low && cell.step <= high ? column : []));
  }

  readStep(step, like) {
    const row = clamp(like?.row ?? 0, 0, this.curves.length - 1);
    const wanted = placeOf(this.edges, step) - 1;
    return this.reading(row, this.filled(row).sort((a, b) => Math.abs(a - wanted) - Math.abs(b - wanted))[0]);
  }

  readNext({ row, column, step }, across, down) {
    if (down) return this.readStep(step, { row: row + down });
    const ahead = this.filled(row).filter((each) => (each - column) * across > 0);
    if (across < 0) ahead.reverse();
    return this.reading(row, ahead.slice(0, Math.abs(across)).at(-1));
  }

  reading(row, column) {
    const cell = this.cells[row]?.[column];
    if (!cell) return null;
    const { x, layer } = this.curves[row];
    const [first, last] = [x[cell.span[0]], x[cell.span[1] - 1]];
    const [left, right] = [column, column + 1].map((at) => clamp(this.frame.x(this.edges[at]), this.frame.left, this.frame.right));
    const box = { class: "cell", x: left, width: right - left, y: this.frame.top + row * this.rowHeight(), height: this.rowHeight() };
    const lines = [
      div("title", layer),
      div("row chosen", `${rounded(cell.value, 6)} at step ${whole(cell.step)}`),
      first < last ? note(`The peak of steps ${whole(first)} to ${whole(last)}.`) : "",
    ];
    return { row, column, step: cell.step, top: box.y, marks: [svg("rect", box)], lines };
  }
}

function layerSection() {
  const diagnosticsOf = (run) => run.curves.flatMap(({ name, layer }) => (layer ? name : []));
  const diagnostics = [...new Set(runs.flatMap(diagnosticsOf))];
  if (!diagnostics.length) return "";
  const options = (names) => names.map((name) => new Option(name, name));
  const select = (ariaLabel, names) => element("select", { ariaLabel, onchange: () => redraw([chart]) }, ...options(names));
  const [diagnostic, run, order] = [select("Diagnostic", diagnostics), select("Run", []), select("Order of layers", Object.keys(LAYER_ORDERS))];
  diagnostic.value = diagnostics.find((name) => name.endsWith("grad_norm")) ?? diagnostics[0];
  const figure = (node) => new LayersFigure(node, runs.find(({ name }) => name === run.value), diagnostic.value, order.value);
  const chart = new Chart("Each layer", figure, diagnostic, run, order);
  follow(["hidden"], () => {
    const names = shownRuns().filter((each) => diagnosticsOf(each).length).map(({ name }) => name);
    const chosen = Math.max(0, names.indexOf(run.value));
    run.replaceChildren(...options(names));
    run.selectedIndex = chosen;
  });
  return section("layers", "Layers", true, chart.card);
}
