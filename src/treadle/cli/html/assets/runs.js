// The runs that page_data.py wrote into the page, best first, and which part of them is in view.

const COLORS = 12;
const DASHES = ["none", "7,3", "2,3", "9,3,2,3", "14,4"];

const { goal, differing, runs } = JSON.parse(document.getElementById("data").textContent);

/** Give each curve its steps `x` and its values `y`. `packed` in curves.py is the other half. */
async function unpack(run) {
  const text = atob(run.packed);
  const zipped = new Uint8Array(text.length).map((_, at) => text.charCodeAt(at));
  const stream = new Blob([zipped]).stream().pipeThrough(new DecompressionStream("deflate"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const bytes = new Uint8Array(planes.length);
  const count = planes.length / 8;
  for (let plane = 0; plane < 8; plane++) {
    for (let at = 0; at < count; at++) bytes[8 * at + plane] = planes[plane * count + at];
  }
  const numbers = new Float64Array(bytes.buffer);
  let start = 0;
  for (const curve of run.curves) {
    curve.x = numbers.subarray(start, (start += curve.kept));
    curve.y = numbers.subarray(start, (start += curve.kept));
    for (let at = 1; at < curve.kept; at++) curve.x[at] += curve.x[at - 1];
  }
}

await Promise.all(runs.map(unpack));
runs.forEach((run, place) => {
  run.color = `--run-${place % COLORS}`;
  run.dash = DASHES[Math.floor(place / COLORS) % DASHES.length];
  run.settings = new Map(run.settings);
  const parameters = asNumber(run.settings.get("parameters"));
  if (Number.isInteger(parameters)) run.settings.set("parameters", whole(parameters));
  run.metrics = new Map(run.metrics.map(([name, value]) => [name, Number(value)]));
  run.lastStep = run.curves.reduce((last, { x }) => Math.max(last, x.at(-1)), 0);
});

/** What the reader has chosen. The browser's history keeps it, for Back and for a reload. */
const view = { range: null, log: false, hidden: [], sort: null, allRows: false, ...history.state };
const viewListeners = [];

/** Call `listener` now, and whenever one of these fields of the view changes. */
function follow(fields, listener) {
  viewListeners.push([fields, listener]);
  listener();
}

function setView(change) {
  Object.assign(view, change);
  for (const [fields, listener] of viewListeners) {
    if (fields.some((field) => field in change)) listener();
  }
  history.replaceState(view, "");
}

const shownRuns = () => runs.filter((run) => !view.hidden.includes(run.name));

/** Those that compete. Runs that have failed do so only while no other can. */
function rankedRuns() {
  const scored = shownRuns().filter((run) => run.score !== null);
  return scored.some((run) => run.canWin) ? scored.filter((run) => run.canWin) : scored;
}

const winner = () => (runs.length > 1 ? rankedRuns()[0] : undefined);
const decisionsOf = (run) => run.events.filter(({ kind }) => kind === "decision" || kind === "rollback");

function allSteps() {
  const last = Math.max(2, ...shownRuns().map((run) => run.lastStep));
  return [-0.015 * last, 1.015 * last];
}

const stepsInView = () => view.range ?? allSteps();

/** Show `width` steps, with `step` at `share` of the way across. */
function zoomTo(width, step, share) {
  const [first, last] = allSteps();
  width = Math.max(4, width);
  const low = clamp(step - share * width, first, last - width);
  setView({ range: width < last - first ? [low, low + width] : null });
}

/** Zoom around a step, or else the middle. */
function zoomBy(factor, step) {
  const [low, high] = stepsInView();
  zoomTo((high - low) / factor, step >= low && step <= high ? step : (low + high) / 2, 0.5);
}

/** The settings that differ between these runs. One that a run did not record is no difference. */
function settingsThatDiffer(among) {
  const values = (name) => new Set(among.flatMap((run) => run.settings.get(name) ?? []));
  return among.length > 1 ? differing.filter((name) => values(name).size > 1) : differing;
}
