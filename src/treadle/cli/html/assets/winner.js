// The answer at the top of the page: the best run, and how each setting goes with the ranking.

const LEAST_RUNS_FOR_A_PLOT = 5;
/** With fewer, chance alone often explains much. */
const LEAST_RUNS_FOR_A_SHARE = 15;
const MOST_TILES = 5;

/**
 * A setting over the ranked runs that record it. Each point has an `x` from 0 to 1, which goes by
 * the order of the values, so that any scale spreads out. Many numbers fall into a few groups.
 */
function spreadOf(name, ranked) {
  const own = ranked.filter((run) => run.settings.has(name));
  const texts = sortedBy([...new Set(own.map((run) => run.settings.get(name)))], { value: (text) => text }, 1);
  const numbers = texts.filter((text) => !Number.isNaN(asNumber(text))).length;
  const continuous = numbers > 4;
  const groups = clamp(Math.floor(own.length / 2), 2, 5);
  const points = own.map((run) => {
    const text = run.settings.get(name);
    const at = texts.indexOf(text);
    return {
      run, text, rank: ranked.findIndex(({ score }) => score === run.score),
      x: continuous ? at / (texts.length - 1) : (at + 0.5) / texts.length,
      group: continuous && at < numbers ? Math.floor((groups * at) / numbers) : text,
    };
  });
  return { name, points, texts, continuous };
}

/** The share of the ranks' variance that a setting's groups explain, less what chance would. */
function influence({ points }) {
  const squares = (some) => {
    const mean = some.reduce((sum, { rank }) => sum + rank, 0) / some.length;
    return some.reduce((sum, { rank }) => sum + (rank - mean) ** 2, 0);
  };
  const groups = [...Map.groupBy(points, ({ group }) => group).values()];
  const within = groups.reduce((sum, group) => sum + squares(group), 0) / (points.length - groups.length);
  return Math.max(0, 1 - within / (squares(points) / (points.length - 1)) || 0);
}

/** A dot for each run, with the best at the top. */
function rankPlot({ name, points, texts, continuous }, count, leaders) {
  // Runs with one value would cover each other.
  const nudge = (place) => (continuous ? 0 : (((place + 2) % 5) - 2) * Math.min(3, 12 / texts.length));
  const dots = points.map(({ run, rank, x, text }, place) => svg("circle", {
    class: place < leaders ? "leading" : "",
    cx: `${3 + 94 * x + nudge(place)}%`, cy: `${9 + (82 * rank) / (count - 1)}%`, r: place ? 2.5 : 4.5,
  }, svg("title", {}, `${run.name}: ${text}`))).reverse();
  const labels = continuous ? [texts[0], texts.at(-1)] : texts.length <= 4 ? texts : [counted(texts.length, "value")];
  return [
    svg("svg", { class: "ranks", role: "img", "aria-label": `The runs' ranks by ${name}` }, ...dots),
    div(continuous ? "axis ends" : "axis", ...labels.map((text) => element("span", { title: text }, brief(text)))),
  ];
}

function settingTile(spread, count) {
  const { name, points, texts, continuous, influence } = spread;
  const own = points[0].text;
  const head = [element("div", { className: "label", title: name }, name), element("div", { className: "figure", title: own }, brief(own))];
  if (count < LEAST_RUNS_FOR_A_PLOT) {
    return div("tile", ...head, note(`against ${texts.filter((text) => text !== own).map(brief).join("; ")}`));
  }
  const scored = points.filter(({ run }) => run.score !== null).length;
  const leaders = Math.min(scored, clamp(Math.round(count / 5), 3, 10));
  const leading = points.slice(0, leaders).sort((a, b) => a.x - b.x);
  const said = continuous ? `Best ${leaders}: ${[...new Set([leading[0], leading.at(-1)].map(({ text }) => brief(text)))].join(" to ")}`
    : `as in ${leading.filter(({ text }) => text === own).length} of the best ${leaders}`;
  const share = points.length < LEAST_RUNS_FOR_A_SHARE ? ""
    : note(influence < 0.05 ? "explains little by itself" : `explains about ${5 * Math.round(20 * influence)}%`);
  return div("tile", ...head, note(said), share, ...rankPlot(spread, count, leaders));
}

/** Settings that always change together, as a width and the parameter count do, share one tile. */
function mostTelling(ranked) {
  const names = settingsThatDiffer(ranked).filter((name) => ranked[0].settings.has(name));
  const grouping = ({ name, points, texts }) => (2 * texts.length > points.length ? name
    : points.map(({ text }) => points.findIndex((other) => other.text === text)).join());
  return [...Map.groupBy(names.map((name) => spreadOf(name, ranked)), grouping).values()]
    .map(([first, ...alike]) => ({ ...first, alike: alike.map(({ name }) => name), influence: influence(first) }))
    .sort((a, b) => b.influence - a.influence);
}

function explanation(ranked) {
  if (ranked.length < 2) return "";
  const spreads = mostTelling(ranked);
  if (!spreads.length) return div("why", note("The ranked runs differ in no setting that they record."));
  const shown = spreads.slice(0, MOST_TILES);
  const remarks = shown.filter(({ alike }) => alike.length).map(({ name, alike }) =>
    `Changing with ${name}: ${alike.slice(0, 3).join(", ")}${alike.length > 3 ? " and more" : ""}.`);
  if (spreads.length > MOST_TILES) remarks.push("The table has more settings.");
  return div("why",
    note(ranked.length < LEAST_RUNS_FOR_A_PLOT ? "Where its settings differ."
      : "Its settings. Those that best explain the ranking come first. Each dot is a run, the best at the top."),
    div("tiles", ...shown.map((spread) => settingTile(spread, ranked.length))),
    remarks.length ? note(remarks.join(" ")) : "");
}

function verdict(ranked) {
  const [best, second] = ranked;
  const shown = shownRuns().length;
  const among = `${counted(shown, "run")}${shown < runs.length ? " shown" : ""}`;
  const tied = ranked.filter((run) => run.score === best.score).length - 1;
  const isOpen = shownRuns().some(({ status }) => !["finished", "idle", "failed"].includes(status));
  const isSure = goal.stated || goal.metric.endsWith("loss");
  const remarks = [
    `${goal.higher ? "Higher" : "Lower"} is better${isSure ? "" : ", going by the name"}.`,
    tied ? `Tied with ${counted(tied, "other run")}.` : second && `The next has ${rounded(second.score)}.`,
    shown > ranked.length && `Not ranked: ${counted(shown - ranked.length, "run")} that failed or had no such value.`,
  ];
  return div("verdict",
    div("label", `★ Best ${isOpen || !best.canWin ? "so far " : ""}of ${among}`),
    element("h2", {}, runLabel(best)),
    div("", `${goal.metric} `, element("strong", {}, rounded(best.score)), " ",
      span("mark", best.bestAt === null ? "(its last)" : `(its best, at step ${whole(best.bestAt)})`)),
    note(remarks.filter(Boolean).join(" ")));
}

function winnerCard() {
  const card = element("div", { id: "winner", className: "card" });
  follow(["hidden"], () => {
    card.hidden = !winner();
    if (card.hidden) return;
    // A run whose metric is not finite has no rank, but tells the most about what not to choose.
    const diverged = shownRuns().filter((run) => run.score === null && run.metrics.has(goal.metric));
    card.replaceChildren(verdict(rankedRuns()), explanation([...rankedRuns(), ...diverged]));
  });
  return card;
}
