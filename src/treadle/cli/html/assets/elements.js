// Making elements and wording numbers. Users' text only ever becomes text nodes and attributes.

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const div = (className, ...children) => element("div", { className }, ...children);
const span = (className, ...children) => element("span", { className }, ...children);
const note = (...children) => element("p", { className: "note" }, ...children);

function button(text, onclick, properties = {}) {
  return element("button", { type: "button", onclick, ...properties }, text);
}

function section(id, title, open, ...children) {
  const summary = element("summary", {}, element("h2", {}, title));
  return element("details", { id, open, className: "section" }, summary, ...children);
}

/** A run's name, after a piece of its line. */
function runLabel(run) {
  const line = { x2: 22, y1: 5, y2: 5, stroke: `var(${run.color})`, "stroke-dasharray": run.dash };
  return span("run", svg("svg", { class: "swatch" }, svg("line", line)), span("name", run.name));
}

const themeColor = (name) => getComputedStyle(document.body).getPropertyValue(name).trim();
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const whole = (number) => number.toLocaleString("en-US");
const naturally = new Intl.Collator("en", { numeric: true }).compare;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function rounded(value, digits = 4) {
  const near = Number(value.toPrecision(digits));
  const size = Math.abs(near);
  if (!Number.isFinite(near) || !near) return String(near);
  if (size < 1e-4 || size >= 1e9) return near.toExponential();
  return String(size >= 10 ** digits ? Math.round(value) : near);
}

function duration(seconds) {
  if (seconds < 120) return `${rounded(seconds, 2)} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** A setting's text as a number, or NaN. */
function asNumber(text) {
  return /^-?[\d.]+(e[-+]?\d+)?$|^\d{1,3}(,\d{3})+$/.test(text) ? Number(text.replaceAll(",", "")) : NaN;
}

/** A setting's text, without the many digits of a value that a search drew. */
const brief = (text) => (text.length > 8 && asNumber(text) % 1 ? rounded(asNumber(text)) : text);

/** Plotly reads some HTML in every label, and `%{` in some. */
function literal(text) {
  return text.replace(/[&<>%]/g, (character) => `&#${character.charCodeAt(0)};`);
}
