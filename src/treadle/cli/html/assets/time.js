// Where each run's time went.

const USES = { data: "#fbbf24", compute: "#cbd5e1", handlers: "#fb7185", validation: "#2dd4bf", saving: "#a78bfa" };

function timeRow(run) {
  const total = Object.values(run.time).reduce((sum, seconds) => sum + seconds);
  if (!total) return div("time", runLabel(run), note("Not recorded."));
  const parts = Object.entries(USES).map(([use, color]) => {
    const percent = (100 * run.time[use]) / total;
    const title = `${use}: ${duration(run.time[use])}, ${percent.toFixed(1)}%`;
    const style = `width: ${percent}%; background: ${color}`;
    return element("span", { title, style }, percent >= 30 ? `${use} ${percent.toFixed(0)}%` : percent >= 10 ? `${percent.toFixed(0)}%` : "");
  });
  const ariaLabel = parts.map(({ title }) => title).join("; ");
  return div("time", runLabel(run), element("div", { className: "bar", role: "img", ariaLabel }, ...parts), span("total", duration(total)));
}

function timeSection() {
  const key = Object.entries(USES).map(([use, color]) => span("", element("i", { style: `background: ${color}` }), use));
  const card = div("card");
  const leftOut = note("Not counted: steps that a kill or a rollback undid, the last save, and the handlers after it.");
  follow(["hidden"], () => card.replaceChildren(div("key", ...key), ...shownRuns().map(timeRow), leftOut));
  return section("time", "Where the time went", runs.length <= MOST_ROWS_UNFOLDED, card);
}
