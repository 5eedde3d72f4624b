// The images and texts that runs logged: a card for each name, with a slider over its steps.

function sampleFigure(run, { name, steps }, step) {
  const [at, items] = steps.findLast(([each]) => each <= step) ?? [];
  const shown = (items ?? []).map(({ png, text }) => (png
    ? element("img", { src: `data:image/png;base64,${png}`, alt: `${name} of ${run.name} at step ${at}` })
    : element("pre", { tabIndex: 0 }, text)));
  const caption = element("figcaption", {}, runLabel(run), span("note", items ? `step ${whole(at)}` : "none yet"));
  return element("figure", {}, caption, div("items", ...shown));
}

function sampleCard(name) {
  const own = (run) => run.samples.find((each) => each.name === name);
  const all = runs.flatMap((run) => own(run) ?? []);
  const steps = [...new Set(all.flatMap((each) => each.steps.map(([step]) => step)))].sort((a, b) => a - b);
  const last = steps.length - 1;
  const slider = element("input", { type: "range", max: last, value: last, hidden: last < 1, ariaLabel: `Step of ${name}` });
  const [label, figures] = [span("step"), div("figures")];
  slider.oninput = () => {
    const step = steps[slider.value] ?? 0;
    label.textContent = slider.ariaValueText = `step ${whole(step)}`;
    figures.replaceChildren(...shownRuns().filter(own).map((run) => sampleFigure(run, own(run), step)));
  };
  follow(["hidden"], slider.oninput);
  const leftOut = all.reduce((sum, each) => sum + each.total - each.steps.length, 0);
  const remark = leftOut ? note(`The samples of ${counted(leftOut, "step")} are missing, or too large for the page.`) : "";
  return div("card", div("head", element("h3", {}, name), slider, label), figures, remark);
}

function sampleSection() {
  const names = [...new Set(runs.flatMap((run) => run.samples.map(({ name }) => name)))];
  return names.length ? section("samples", "Samples", true, ...names.map(sampleCard)) : "";
}
