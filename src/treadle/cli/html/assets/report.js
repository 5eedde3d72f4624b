// Building the page. Users' names only ever become text nodes.

const COLORS = [
  "#2563eb", "#ea580c", "#059669", "#c026d3", "#ca8a04", "#0891b2", "#dc2626", "#64748b",
];
const USES = { data: "#fbbf24", compute: "#cbd5e1", validation: "#2dd4bf", saving: "#a78bfa" };

const runs = JSON.parse(document.getElementById("runs").textContent);
runs.forEach((run, place) => {
  run.color = COLORS[place] ?? `hsl(${Math.round(place * 137.5) % 360}, 60%, 45%)`;
});

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

const span = (className, ...children) => element("span", { className }, ...children);
const card = (id, ...children) => element("div", { id, className: "card" }, ...children);
const heading = (text) => element("h3", {}, text);
const whole = (number) => number.toLocaleString("en-US");
const rounded = (value) => (typeof value === "number" ? String(+value.toPrecision(4)) : value);

function keyed(color, text) {
  const swatch = element("span", { className: "swatch", style: `background: ${color}` });
  return span("", swatch, text);
}

function duration(seconds) {
  if (seconds < 120) return `${rounded(+seconds.toPrecision(2))} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

function table(head, rows) {
  const line = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));
  return element("table", {}, line("th", head), ...rows.map((row) => line("td", row)));
}

function section(title, note, open, content) {
  const summary = element("summary", {}, element("h2", {}, title), span("note", note));
  return element("details", { open }, summary, content);
}

function summary() {
  const rows = runs.map((run) => [
    keyed(run.color, run.name),
    span(run.status, run.status),
    ...[run.step, run.epoch, run.restarts, run.skipped.count].map(whole),
    run.best ? `${run.best.name} ${rounded(run.best.value)} at step ${whole(run.best.step)}` : "",
  ]);
  const problems = runs.flatMap((run) => run.problems.map((problem) =>
    element("p", { className: "problem" }, `${run.name}: ${problem}`)));
  const head = ["Run", "Status", "Steps", "Epochs", "Restarts", "Skipped steps", "Best"];
  return card("summary", table(head, rows), ...problems);
}

function settingsTable(onlyDiffering) {
  const settings = runs.map((run) => new Map(run.settings));
  const rows = [...new Set(settings.flatMap((own) => [...own.keys()]))]
    .map((name) => [name, ...settings.map((own) => own.get(name) ?? "not set")])
    .filter(([, ...values]) => !onlyDiffering || new Set(values).size > 1);
  const head = ["Setting", ...runs.map((run) => keyed(run.color, run.name))];
  return rows.length ? table(head, rows) : span("note", "None of those that a run records.");
}

function timeSpent() {
  const rows = runs.map((run) => {
    const total = Object.values(run.time).reduce((sum, seconds) => sum + seconds);
    if (!total) return [run.name, span("note", "Not recorded."), ""];
    const parts = Object.entries(run.time).map(([use, seconds]) => {
      const percent = (100 * seconds) / total;
      return element("span", {
        title: `${use}: ${duration(seconds)}, ${percent.toFixed(1)}%`,
        style: `width: ${percent}%; background: ${USES[use]}`,
      }, percent >= 9 ? `${percent.toFixed(0)}%` : "");
    });
    return [run.name, element("div", { className: "bar" }, ...parts), duration(total)];
  });
  const key = span("note", ...Object.entries(USES).map(([use, color]) => keyed(color, use)));
  return card("time", heading("Where the time went"), table(["Run", key, "Total"], rows));
}

/** Each name's (run, item) pairs, for one of the lists that every run has. */
function byName(list) {
  const found = new Map();
  for (const run of runs) {
    for (const item of run[list]) found.set(item.name, [...(found.get(item.name) ?? []), [run, item]]);
  }
  return found;
}

function kindOf(name) {
  if (name.startsWith("diagnostics/")) return "diagnostics";
  return name.startsWith("time/") || name.endsWith("/samples") ? "speed" : "metrics";
}

function curveSection(kind, title, note, open) {
  const rank = ([name]) => (name.endsWith("/loss") ? 0 : name.startsWith("train/") ? 2 : 1);
  const cards = [...byName("curves")]
    .filter(([name]) => kindOf(name) === kind)
    .sort((a, b) => rank(a) - rank(b))
    .map(([name, members]) => {
      const node = chart(element("div", { className: "chart" }), () => curvesFigure(members));
      return element("div", { className: "card" }, heading(name), node);
    });
  const grid = element("div", { id: kind, className: "grid" }, ...cards);
  return cards.length ? section(title, note, open, grid) : "";
}

function layerSection() {
  const groups = [...byName("layers")];
  if (!groups.length) return "";
  const options = (names) => names.map((name) => new Option(name));
  const group = element("select", { ariaLabel: "Diagnostic" }, ...options(groups.map(([n]) => n)));
  const run = element("select", { ariaLabel: "Run" });
  const members = () => groups[group.selectedIndex][1];
  const node = chart(element("div", {}), () => layersFigure(members()[run.selectedIndex][1]));
  const layers = Math.max(...groups.flatMap(([, all]) => all.map(([, grid]) => grid.layers.length)));
  node.style.height = `${Math.min(700, Math.max(180, 40 + 16 * layers))}px`;
  run.onchange = () => repaint([node]);
  group.onchange = () => {
    const names = members().map(([each]) => each.name);
    const chosen = Math.max(0, names.indexOf(run.selectedOptions[0]?.textContent));
    run.replaceChildren(...options(names));
    run.selectedIndex = chosen;
    repaint([node]);
  };
  group.selectedIndex = Math.max(0, groups.findIndex(([name]) => name.endsWith("grad_norm")));
  group.onchange();
  const note = "A row per layer. A cell that covers several steps shows their peak.";
  return section("Layers", note, true, card("layers", group, run, node));
}

function connectControls() {
  document.getElementById("legend").append(...runs.map((run) => {
    const properties = { type: "button", ariaPressed: "true", title: "Show or hide this run" };
    const button = element("button", properties, keyed(run.color, run.name));
    button.onclick = () => {
      if (!view.hidden.delete(run)) view.hidden.add(run);
      button.ariaPressed = String(!view.hidden.has(run));
      repaint();
    };
    return button;
  }));
  document.getElementById("log").onchange = (event) => {
    view.log = event.target.checked;
    repaint();
  };
  document.getElementById("reset").onclick = () => followZoom({ "xaxis.autorange": true });
}

document.title = `${runs.map((run) => run.name).join(", ")} · Treadle report`;
connectControls();
document.querySelector("main").append(
  summary(),
  element("div", { className: "pair" },
    runs.length > 1 ? card("differing", heading("Settings that differ"), settingsTable(true)) : "",
    timeSpent()),
  curveSection("metrics", "Metrics",
    "By step. Drag to zoom. A bold line over a faint one is its mean.  ▼ resumed  ▲ skipped  × not finite", true)
    || element("p", { className: "note" }, "There are no metrics yet."),
  layerSection(),
  curveSection("diagnostics", "Diagnostics", "Of the whole model.", true),
  curveSection("speed", "Speed and sizes", "", false),
  section("All settings", "", false, card("settings", settingsTable(false))),
);
