// Reading and zooming a chart by mouse, finger and keyboard. A finger never zooms: it scrolls.

const LEAST_DRAG = 6;
const tip = document.getElementById("tip");

/** The one reading on display, with its chart. */
let current = null;
/** The zoom buttons keep to it, since pressing one ends the reading. */
let lastStepRead;

function showReading(chart, reading) {
  current?.chart.overlay.replaceChildren();
  current = reading ? { chart, reading } : null;
  tip.replaceChildren(...(reading?.lines ?? []));
  if (!reading) return;
  lastStepRead = reading.step;
  chart.overlay.replaceChildren(...reading.marks);
  // Beside the point if there is room, and otherwise clear of the chart.
  const box = chart.node.getBoundingClientRect();
  const x = box.left + chart.figure.frame.x(reading.step);
  const { offsetWidth: width, offsetHeight: height } = tip;
  const room = document.documentElement.clientWidth - width - 8;
  const beside = [x + 16, x - 16 - width].find((left) => left >= 8 && left <= room);
  const clear = box.bottom + height < innerHeight ? box.bottom : box.top - height;
  const top = clamp(beside === undefined ? clear : box.top + reading.top, 56, innerHeight - height - 8);
  tip.style.translate = `${scrollX + (beside ?? clamp(x - width / 2, 8, room))}px ${scrollY + top}px`;
}

/** After a chart is drawn anew, the keyboard keeps its place. */
function readAgain(chart) {
  if (current?.chart !== chart) return;
  const keeps = chart.node.matches(":focus-visible");
  showReading(chart, keeps && chart.figure.readStep(current.reading.step, current.reading));
}

function listenTo(chart) {
  const { node } = chart;
  let dragFrom = null;
  const place = ({ clientX, clientY }) => {
    const [box, { frame }] = [node.getBoundingClientRect(), chart.draw()];
    return [clamp(clientX - box.left, frame.left, frame.right), clientY - box.top];
  };
  const leave = () => {
    dragFrom = null;
    if (current?.chart === chart) showReading(chart, null);
    chart.overlay.replaceChildren();
  };
  node.onpointerdown = (event) => {
    if (event.pointerType === "touch" || event.button) return;
    [dragFrom] = place(event);
    node.setPointerCapture(event.pointerId);
  };
  node.onpointermove = (event) => {
    const [x, y] = place(event);
    const width = Math.abs(x - (dragFrom ?? x));
    if (width < LEAST_DRAG) return showReading(chart, chart.figure.readAt(x, y));
    showReading(chart, null);
    const band = { class: "band", x: Math.min(x, dragFrom), width, height: chart.figure.frame.bottom };
    chart.overlay.replaceChildren(svg("rect", band));
  };
  node.onpointerup = (event) => {
    const [x, y] = place(event);
    const from = dragFrom ?? x;
    leave();
    if (Math.abs(x - from) < LEAST_DRAG) return showReading(chart, chart.figure.readAt(x, y));
    const [a, b] = [from, x].map((each) => chart.figure.frame.stepAt(each));
    zoomTo(Math.abs(b - a), (a + b) / 2, 0.5);
  };
  node.onpointerleave = (event) => event.pointerType === "touch" || leave();
  node.onpointercancel = node.onblur = leave;
  node.ondblclick = () => setView({ range: null });
  node.onkeydown = (event) => {
    if (!event.ctrlKey && !event.metaKey && !event.altKey && press(chart, event)) event.preventDefault();
  };
}

/** Say whether the key meant anything. */
function press(chart, { key, shiftKey }) {
  const figure = chart.draw();
  const { low, high } = figure.frame;
  const reading = current?.chart === chart ? current.reading : null;
  const jump = (step) => showReading(chart, figure.readStep(step, reading));
  const move = (across, down) => {
    if (!reading) return jump(across < 0 ? high : low);
    const next = figure.readNext(reading, across * (shiftKey ? 10 : 1), down);
    if (next) showReading(chart, next);
    // At the edge of the view, go on to the steps beyond.
    else if (across && view.range) zoomTo(high - low, across > 0 ? high : low, 0.5);
  };
  const action = {
    ArrowLeft: () => move(-1, 0),
    ArrowRight: () => move(1, 0),
    ArrowUp: () => move(0, -1),
    ArrowDown: () => move(0, 1),
    Home: () => jump(low),
    End: () => jump(high),
    "+": () => zoomBy(2, reading?.step),
    "=": () => zoomBy(2, reading?.step),
    "-": () => zoomBy(0.5, reading?.step),
    0: () => setView({ range: null }),
    Escape: () => showReading(chart, null),
  }[key];
  action?.();
  return Boolean(action);
}
