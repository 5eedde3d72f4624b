// The table of runs, which also shows and hides them, and the settings that they share.

const FIRST_ROWS = 8;
const MOST_ROWS_UNFOLDED = 12;
const MOST_OTHER_METRICS = 3;

const hide = (some) => setView({ hidden: some.map(({ name }) => name) });
const toggle = (run) => hide(runs.filter((each) => (each === run) !== view.hidden.includes(each.name)));

/** Rebuilding the table must not take the keyboard's place away, so each control has a key. */
function control(key, node) {
  node.dataset.key = key;
  return node;
}

function runCell(run) {
  if (runs.length === 1) return runLabel(run);
  const box = element("input", { type: "checkbox", checked: true, ariaLabel: `Show ${run.name}`, onchange: () => toggle(run) });
  const only = () => hide(runs.filter((each) => each !== run));
  return div("pick",
    element("label", {}, control(`show ${run.name}`, box), runLabel(run)),
    control(`only ${run.name}`, button("only this", only, { className: "quiet", ariaLabel: `Show only ${run.name}` })));
}

/** Each has a `title`, a run's `value` to sort by, which may be missing, and how to `show` that. */
function tableColumns(shown) {
  const ranked = rankedRuns();
  const number = (title, value, show = whole) => ({ title, value, show, kind: "number" });
  const setting = (title) => ({
    title, kind: "setting", value: (run) => run.settings.get(title),
    show: (text) => element("span", { title: text }, brief(text)),
  });
  const metrics = [...new Set(shown.flatMap((run) => [...run.metrics.keys()]))]
    .filter((name) => name !== goal?.metric && !name.startsWith("train/"));
  const score = (value, { bestAt }) => span("", rounded(value), bestAt === null ? "" : span("note", ` at ${whole(bestAt)}`));
  const rank = (run) => (ranked.includes(run) ? ranked.findIndex((each) => each.score === run.score) + 1 : undefined);
  // Beside a best value, they would pass for those of the same step.
  const last = shown.some((run) => run.bestAt !== null) ? " (last)" : "";
  return [
    runs.length > 1 && { title: "Rank", kind: "rank", value: rank, show: (place) => (place === 1 ? "★ 1" : whole(place)) },
    { title: "Run", kind: "name", value: (run) => run.name, show: (_, run) => runCell(run) },
    goal && { title: goal.metric, kind: "score", value: (run) => run.metrics.get(goal.metric), show: score },
    ...settingsThatDiffer(shown).map(setting),
    ...metrics.slice(0, MOST_OTHER_METRICS).map((name) => number(name + last, (run) => run.metrics.get(name), (value) => rounded(value))),
    { title: "Status", kind: "status", value: (run) => run.status, show: (status) => span(status, status) },
    number("Steps", (run) => run.step),
    runs.length <= 2 && number("Epochs", (run) => run.epoch),
    (runs.length <= 2 || shown.some((run) => run.restarts)) && number("Restarts", (run) => run.restarts),
    shown.some((run) => run.skipped) && number("Skipped steps", (run) => run.skipped),
  ].filter(Boolean).map((column) => ({ ...column, key: `${column.kind} ${column.title}` }));
}

/** Numbers come before words, and runs with no value come last in either direction. */
function sortedBy(shown, { value }, sign) {
  const keyOf = (run) => {
    const found = value(run);
    const number = typeof found === "string" ? asNumber(found) : found ?? NaN;
    return !Number.isNaN(number) ? [0, number] : typeof found === "string" ? [1, found] : [2, 0];
  };
  return shown.map((run) => [...keyOf(run), run]).sort(([kind, a], [other, b]) =>
    kind - other || sign * (kind === 1 ? naturally(a, b) : a - b)).map(([, , run]) => run);
}

function runTable(shown) {
  const columns = tableColumns(shown);
  const sorted = columns.find(({ key }) => key === view.sort?.key) ?? columns[0];
  const sign = sorted.key === view.sort?.key ? view.sort.sign : 1;
  const heads = columns.map(({ key, title, kind }) => {
    const sort = () => setView({ sort: { key, sign: key === sorted.key ? -sign : kind === "score" && goal.higher ? -1 : 1 } });
    const ariaSort = key === sorted.key && shown.length > 1 ? (sign > 0 ? "ascending" : "descending") : null;
    return element("th", { className: kind, scope: "col", ariaSort }, control(key, button(title, sort)));
  });
  const folded = shown.length > MOST_ROWS_UNFOLDED && !view.allRows;
  const best = winner();
  const rows = sortedBy(shown, sorted, sign).slice(0, folded ? FIRST_ROWS : undefined).map((run) =>
    element("tr", { className: run === best ? "best" : "" }, ...columns.map(({ title, kind, value, show }) => {
      const cell = element("td", { className: kind }, value(run) === undefined ? "–" : show(value(run), run));
      cell.dataset.title = title;
      return cell;
    })));
  return element("table", {}, element("thead", {}, element("tr", {}, ...heads)), element("tbody", {}, ...rows));
}

function tableFooter(shown) {
  const hidden = runs.filter((run) => !shown.includes(run));
  const fold = view.allRows ? `List only the first ${FIRST_ROWS}` : `List all ${shown.length} runs`;
  const chips = hidden.map((run) => control(`show ${run.name}`, button(runLabel(run), () => toggle(run), { title: "Show this run" })));
  return [
    div("actions",
      shown.length > MOST_ROWS_UNFOLDED ? control("fold", button(fold, () => setView({ allRows: !view.allRows }))) : "",
      hidden.length ? control("all", button("Show all runs", () => hide([]))) : ""),
    hidden.length ? div("hidden-runs", note(`${counted(hidden.length, "run")} hidden:`), ...chips) : "",
  ];
}

/** Runs with the same trouble share a line. */
function problemList(shown) {
  const all = shown.flatMap(({ name, error, problems }) =>
    [...(error ? [`It failed with ${error}`] : []), ...problems].map((text) => ({ text, name })));
  const lines = [...Map.groupBy(all, ({ text }) => text)].map(([text, own]) =>
    element("p", { className: "problem" }, element("strong", {}, own.map(({ name }) => name).join(", ")), `: ${text}`));
  const more = element("details", {}, element("summary", {}, `${lines.length - 3} more`), ...lines.slice(3));
  return lines.length > 4 ? [...lines.slice(0, 3), more] : lines;
}

function runsCard() {
  const card = element("div", { id: "runs", className: "card" });
  follow(["hidden", "sort", "allRows"], () => {
    const shown = shownRuns();
    const focused = card.contains(document.activeElement) && document.activeElement.dataset.key;
    const scrollLeft = card.firstChild?.scrollLeft ?? 0;
    card.replaceChildren(div("scroller", runTable(shown)), ...tableFooter(shown), ...problemList(shown));
    card.firstChild.scrollLeft = scrollLeft;
    const controls = [...card.querySelectorAll("[data-key]")];
    if (focused) (controls.find(({ dataset }) => dataset.key === focused) ?? controls[0]).focus({ preventScroll: true });
  });
  return card;
}

/** With the table's columns, these are all the settings. */
function sharedSettings() {
  const list = element("dl", { className: "card" });
  follow(["hidden"], () => {
    const shown = shownRuns();
    const values = Map.groupBy(shown.flatMap((run) => [...run.settings]), ([name]) => name);
    const inTable = settingsThatDiffer(shown);
    list.replaceChildren(...[...values].filter(([name]) => !inTable.includes(name)).map(([name, pairs]) =>
      div("", element("dt", {}, name), element("dd", {}, [...new Set(pairs.map(([, text]) => text))].join("; ")))));
  });
  return section("settings", runs.length > 1 ? "Other settings" : "Settings", runs.length === 1, list);
}
