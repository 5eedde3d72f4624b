// A chart's card. Plotly draws it, while it is on the screen, and gestures.js makes it respond.

const charts = new Map();
const onScreen = new Set();
const stale = new Set();

const screenWatcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    onScreen[isIntersecting ? "add" : "delete"](charts.get(target));
  }
  drawStale();
}, { rootMargin: "200px" });
const sizeWatcher = new ResizeObserver((entries) => {
  redraw(entries.map(({ target }) => charts.get(target)).filter((chart) => chart.width !== chart.node.clientWidth));
});

function redraw(some = charts.values()) {
  for (const chart of some) {
    stale.add(chart);
    chart.node.ariaBusy = "true";
  }
  setTimeout(drawStale);
}

/** One at a time, so that the page shows each as it comes and can be scrolled meanwhile. */
function drawStale() {
  const chart = [...onScreen].find((each) => stale.has(each));
  if (!chart) return;
  setTimeout(drawStale);
  chart.draw();
}

/** Where steps lie in a chart, in pixels. The margins are fixed, so that Plotly agrees. */
class Frame {
  constructor(node, left, right) {
    [this.low, this.high] = stepsInView();
    [this.left, this.right] = [left, node.clientWidth - right];
    [this.top, this.bottom] = [10, node.clientHeight - 24];
    this.width = this.right - this.left;
    this.margin = { l: left, r: right, t: 10, b: 24, autoexpand: false };
  }

  x(step) {
    return this.left + (this.width * (step - this.low)) / (this.high - this.low);
  }

  stepAt(x) {
    return this.low + ((x - this.left) * (this.high - this.low)) / this.width;
  }
}

/**
 * `makeFigure(node)` gives a figure, which has a `title`, a `frame`, Plotly's `traces` and `layout`,
 * a `caption`, and three ways to get a reading: `readAt(x, y)`, `readStep(step, like)` and
 * `readNext(reading, across, down)`. A reading has a `step`, `marks` to draw, and `lines` to show
 * at the height `top`.
 */
class Chart {
  constructor(title, makeFigure, ...controls) {
    this.makeFigure = makeFigure;
    this.plot = div("plot");
    this.overlay = svg("svg", { class: "overlay" });
    const ariaLabel = `Chart of ${title}. Arrow keys read values, and plus and minus zoom.`;
    const properties = { className: "chart", tabIndex: 0, role: "application", ariaLabel };
    this.node = element("div", properties, this.plot, this.overlay);
    this.caption = note();
    const save = button("Save", () => this.save(), { className: "quiet", ariaLabel: `Save a picture of ${title}` });
    const head = div("head", element("h3", {}, title), ...controls, save);
    this.card = div("card", head, this.node, this.caption);
    charts.set(this.node, this);
    redraw([this]);
    screenWatcher.observe(this.node);
    sizeWatcher.observe(this.node);
    listenTo(this);
  }

  /** Bring it up to date, and return its figure. */
  draw() {
    if (!stale.delete(this)) return this.figure;
    this.width = this.node.clientWidth;
    this.figure = this.makeFigure(this.node);
    this.caption.textContent = this.figure.caption;
    Plotly.react(this.plot, this.figure.traces, this.layout(), { staticPlot: true });
    this.node.ariaBusy = "false";
    readAgain(this);
    return this.figure;
  }

  layout() {
    const { frame, layout } = this.figure;
    return {
      width: this.width, height: this.node.clientHeight, margin: { ...frame.margin },
      paper_bgcolor: themeColor("--card"), plot_bgcolor: themeColor("--card"), showlegend: false,
      font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: themeColor("--muted") },
      xaxis: {
        range: [frame.low, frame.high], tickformat: ",d", tickangle: 0, nticks: Math.ceil(frame.width / 60),
        ...(frame.high - frame.low < frame.width / 60 ? { dtick: 1 } : {}),
        showgrid: false, zeroline: false, linecolor: themeColor("--border"),
      },
      ...structuredClone(layout),
    };
  }

  /** A picture that can stand alone: it names its metric and its runs. */
  save() {
    const { title, traces } = this.draw();
    const named = traces.filter((trace) => trace.showlegend).length;
    const height = Math.max(520, this.node.clientHeight + 100, 140 + 20 * named);
    const layout = this.layout();
    Object.assign(layout, { title: { text: literal(title) }, showlegend: named > 0, margin: { t: 60 } });
    layout.font = { ...layout.font, size: 13, color: themeColor("--text") };
    layout.xaxis.title = { text: "step" };
    layout.yaxis.automargin = true;
    const filename = title.replace(/[^\p{L}\p{N}_.]+/gu, "-").slice(0, 100);
    Plotly.downloadImage({ data: traces, layout }, { format: "png", width: 1100, height, scale: 2, filename });
  }
}
