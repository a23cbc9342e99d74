// The metrics, a chart each.

const MAIN = (
  "eval/reward reward eval/loss eval/accuracy eval/win_rate accuracy kl entropy completion_length loss margin " +
  "grad_norm zero_spread truncated"
).split(" ");
const MOST_CHARTS = 60;
const view = { family: "main", range: null, log: new Set(), wide: new Set() };
const metricNames = (chosen) => [...new Set(chosen.flatMap((run) => [...run.curves.keys()]))];

const FAMILIES = new Map([
  ["main", (name) => MAIN.includes(name)],
  ["eval", (name) => name.startsWith("eval/")],
  ["reward", (name) => /^reward(\/|$)/.test(name)],
  ["loss", (name) => /^loss(\/|$)/.test(name)],
  ["speed", (name) => /^(time\/|tokens_per_second)/.test(name)],
  ["all", () => true],
]);

// The x axis that all the charts share. It never runs past the last step of the runs that are shown.
const zoom = {
  end: () => Math.max(0, ...visibleRuns().flatMap((run) => run.axes.map((axis) => axis[byId("axis").value].at(-1)))),

  range: () => view.range ?? [0, zoom.end()],

  to(ends) {
    view.range = ends && zoom.clamped(ends);
    byId("unzoom").setAttribute("aria-disabled", !view.range); // a disabled button would lose the focus
    byId("zoom-out").setAttribute("aria-disabled", !view.range);
    for (const plot of byId("charts").querySelectorAll(".plot")) plot.redraw();
  },

  // Scales the range about `centre`, and then moves it by `shift` times its width.
  by(factor, centre, shift = 0) {
    const [left, right] = zoom.range();
    const about = centre ?? (left + right) / 2;
    const width = (right - left) * factor;
    const from = Math.max(0, Math.min(about - (about - left) * factor + shift * width, zoom.end() - width));
    zoom.to([from, from + width]);
  },

  // Returns the ends within the runs' steps and at least a step apart, or null if that is the whole axis.
  clamped([from, to]) {
    const end = zoom.end();
    const [round, least] = onTimeAxis() ? [(x) => Number(x.toPrecision(7)), end / 1e4] : [Math.round, 1];
    const right = Math.min(Math.max(round(to), least), end);
    const left = Math.max(Math.min(round(from), right - least), 0);
    return from >= end || (left === 0 && right === end) ? null : [left, right];
  },
};

function curveCard(name) {
  const options = {
    label: `${name}; arrow keys read its values, and plus and minus zoom`,
    lines: linesOf(name),
    unit: onTimeAxis() ? unitFor(zoom.end()) : undefined,
    wholeX: !onTimeAxis(),
    logY: view.log.has(name),
    zoom,
  };
  const [plot, omitted] = chart(options);
  const toggle = (text, names, apply) => {
    const onclick = ({ target }) => {
      if (!names.delete(name)) names.add(name);
      target.setAttribute("aria-pressed", names.has(name));
      apply(names.has(name));
      plot.redraw();
    };
    return html("button", { class: "link", "aria-pressed": names.has(name), onclick }, text);
  };
  const card = html(
    "figure",
    { class: view.wide.has(name) ? "card wide" : "card" },
    html(
      "figcaption",
      {},
      html("h3", {}, name),
      toggle("log", view.log, (on) => (options.logY = on)),
      toggle("wide", view.wide, (on) => card.classList.toggle("wide", on)),
    ),
    plot,
    omitted,
  );
  return card;
}

function showCurves() {
  const typed = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const wanted = typed.length ? (name) => typed.some((word) => name.toLowerCase().includes(word)) : FAMILIES.get(view.family);
  const rank = (name) => (MAIN.includes(name) ? MAIN.indexOf(name) : MAIN.length);
  const logged = metricNames(visibleRuns());
  const names = logged.filter(wanted).sort((a, b) => rank(a) - rank(b) || a.localeCompare(b, "en", { numeric: true }));
  const nothing = !visibleRuns().length ? "No run is chosen." : logged.length ? "No metric matches." : "No step has been logged yet.";
  put(byId("charts"), names.length ? names.slice(0, MOST_CHARTS).map(curveCard) : empty(nothing));
  zoom.to(view.range);
  for (const chip of byId("families").children) chip.setAttribute("aria-pressed", !typed.length && chip.value === view.family);

  const curves = visibleRuns().flatMap((run) => names.map((name) => run.curves.get(name)).filter(Boolean));
  const banded = byId("bands").checked && seedGroups.some((group) => group.runs.filter((run) => run.visible).length > 1);
  const notes = [
    names.length > MOST_CHARTS && `These are the first ${MOST_CHARTS} of ${whole(names.length)} metrics; filter to see the others.`,
    banded && "A group's line is the mean of its seeds, and its band spans the lowest and the highest seed.",
    curves.some((curve) => curve.low) && "A band round one run's evaluation is its 95% interval.",
    visibleRuns().some((run) => run.fork) &&
      "A diamond marks the last point that a fork shares with its parent. If the parent is not shown, its part is dotted.",
    curves.some((curve) => curve.min) &&
      "Long curves are thinned: a point is the mean of several steps, and the shading spans their lowest and highest values.",
    curves.some((curve) => curve.nulls.length) && "A cross at the top marks a value that was not finite.",
    onTimeAxis() && "Time is the sum of the steps' seconds, without compilation, evaluations and saving.",
    names.length && "To zoom, drag across a chart, or focus it and press + or −. Then < and > move, and 0 resets.",
  ];
  put(byId("curves-note"), notes.filter(Boolean).join(" "));
}

function setUpCurves() {
  for (const [family, belongs] of FAMILIES) {
    const count = metricNames(runs).filter(belongs).length;
    const onclick = () => {
      [view.family, byId("filter").value] = [family, ""];
      showCurves();
    };
    if (count) byId("families").append(html("button", { value: family, onclick }, `${family} `, html("small", {}, count)));
  }
  byId("filter").oninput = byId("smoothing").oninput = showCurves;
  byId("axis").onchange = () => {
    view.range = null;
    showCurves();
  };
  byId("zoom-in").onclick = () => zoom.by(0.5);
  byId("zoom-out").onclick = () => zoom.by(2);
  byId("unzoom").onclick = () => zoom.to(null);
  byId("bands").parentNode.hidden = seedGroups.every((group) => group.runs.length < 2);
}
