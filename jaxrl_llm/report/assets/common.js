// The runs, and what every section builds with. Text enters the page only as text nodes and attributes' values.

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const COLOURS = 7;
const DASHES = ["none", "7 4", "11 3 2 3", "3 3"]; // for when the colours run out

// Maps, since a metric or a setting may be called "constructor".
const runs = report.runs.map((run, index) => ({
  ...run,
  index,
  visible: true,
  settings: new Map(run.settings),
  thumbnails: new Map(run.samples.thumbnails),
  curves: new Map(run.curves.map((curve) => [curve.name, { ...curve, ...run.axes[curve.axis] }])),
}));
const visibleRuns = () => runs.filter((run) => run.visible);

// The runs that differ only in their seed. A group's `runs` has one for each seed.
const seedGroups = report.groups.map(({ name, runs: seeds, repeats }, index) => {
  const group = { name, index: `group ${index}`, runs: seeds.map((number) => runs[number]) };
  for (const number of [...seeds, ...repeats]) runs[number].group = group;
  return group;
});
const groupNamed = (name) => seedGroups.find((group) => group.name === name);

// While seeds are drawn as bands, a group's runs share its colour.
function paint() {
  const pen = (index) => ({
    colour: `var(--run${index % COLOURS})`,
    dashes: DASHES[Math.floor(index / COLOURS) % DASHES.length],
  });
  const banded = byId("bands").checked;
  seedGroups.forEach((group, index) => Object.assign(group, pen(banded ? index : group.runs[0].index)));
  for (const run of runs) Object.assign(run, pen(banded ? seedGroups.indexOf(run.group) : run.index));
}

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.assign(node.style, value); // the policy forbids the attribute
    else if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null) node.setAttribute(name, value);
  }
  for (const child of children.flat(3)) if (child || child === 0) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function put(node, ...children) {
  node.replaceChildren();
  return fill(node, {}, children);
}

const empty = (text) => html("p", { class: "empty" }, text);
const ink = (run) => ({ style: { color: run.colour }, "data-run": run.index });
const swatch = (run) =>
  svg(
    "svg",
    { class: "swatch", viewBox: "0 0 22 8", "aria-hidden": true, style: { color: run.colour } },
    svg("path", { d: "M0 4H22", "stroke-dasharray": run.dashes }),
  );
const named = (run) => html("span", { class: "named" }, swatch(run), html("bdi", {}, run.name));

function table(headings, rows) {
  const head = html("tr", {}, headings.map((heading) => html("th", { scope: "col" }, heading)));
  return html("table", {}, html("thead", {}, head), html("tbody", {}, rows));
}

const whole = (value) => value.toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function figure(value, digits = 4) {
  if (value == null) return "–";
  const size = Math.abs(value);
  const text =
    size && (size < 1e-3 || size >= 1e7)
      ? Number(value.toPrecision(digits)).toExponential().replace("e+", "e")
      : value.toLocaleString("en-US", size >= 1e3 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
  return text.replace(/^-0$/, "0").replace(/^-/, "−");
}

const signed = (value) => (value > 0 ? "+" : "") + figure(value, 3);

// The unit in which a time of about this many seconds reads best, as [seconds, name].
const unitFor = (seconds) => (seconds >= 7200 ? [3600, "h"] : seconds >= 180 ? [60, "min"] : [1, "s"]);

function duration(seconds) {
  const [size, name] = seconds > 0 && seconds < 0.1 ? [0.001, "ms"] : unitFor(seconds);
  return `${figure(seconds / size, 3)} ${name}`;
}

function nearest(values, target) {
  let best = 0;
  for (let i = 1; i < values.length; i++) if (Math.abs(values[i] - target) < Math.abs(values[best] - target)) best = i;
  return best;
}
