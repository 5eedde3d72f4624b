// Putting the page together.

function connectHeader() {
  const [log, reset, zoomIn, zoomOut] = ["log", "reset", "zoom-in", "zoom-out"].map((id) => document.getElementById(id));
  log.onchange = () => setView({ log: log.checked });
  reset.onclick = () => setView({ range: null });
  zoomIn.onclick = () => zoomBy(2, lastStepRead);
  zoomOut.onclick = () => zoomBy(0.5, lastStepRead);
  follow(["log", "range"], () => {
    log.checked = view.log;
    reset.disabled = zoomOut.disabled = !view.range;
  });
}

/** How to work a chart, and what the marks that it may have mean. */
function chartGuide() {
  const curves = runs.flatMap((run) => run.curves);
  const kinds = new Set(runs.flatMap((run) => run.events.map(({ kind }) => kind)));
  if (curves.some(({ y }) => !y.every(Number.isFinite))) kinds.add("not finite");
  return note(
    span("mouse", "Point to read a value, and drag to zoom. Or Tab to a chart, and use the arrows, + and −. "),
    span("touch", "Tap to read a value, and + to zoom in on it. "),
    curves.some(({ kept }) => kept >= LEAST_POINTS_FOR_A_TREND) ? "A bold line smooths the faint one. " : "",
    ...[...kinds].map((kind) => span("mark", `${MARKS[kind].sign} ${kind}`)),
  );
}

/** The journals in words, since a mark is small. */
function decisionSection() {
  if (!runs.some((run) => decisionsOf(run).length)) return "";
  const card = div("card");
  follow(["hidden"], () => card.replaceChildren(...shownRuns().flatMap((run) =>
    decisionsOf(run).map(({ text }) => div("decision", runLabel(run), span("", text))))));
  return section("decisions", "Decisions and rollbacks", runs.flatMap(decisionsOf).length <= MOST_ROWS_UNFOLDED, card);
}

const isDiagnostic = (name) => name.startsWith("diagnostics/");
const isSpeed = (name) => name.startsWith("time/") || name.endsWith("/samples");

document.title = `${runs.length > 3 ? counted(runs.length, "run") : runs.map(({ name }) => name).join(", ")} · Treadle report`;
connectHeader();
document.querySelector("main").append(
  winnerCard(),
  runsCard(),
  curveSection("metrics", "Metrics by step", true, (name) => !isDiagnostic(name) && !isSpeed(name), chartGuide())
    || note("There are no metrics yet."),
  decisionSection(),
  sampleSection(),
  layerSection(),
  curveSection("diagnostics", "Diagnostics of the whole model", true, isDiagnostic),
  timeSection(),
  curveSection("speed", "Speed and sizes", false, isSpeed),
  sharedSettings(),
);
follow(["range", "log", "hidden"], () => redraw());
matchMedia("(prefers-color-scheme: dark)").onchange = () => redraw();
