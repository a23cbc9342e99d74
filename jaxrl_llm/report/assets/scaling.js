// Reward against compute: each run's points, and its fit or the reason that it has none.

const BEYOND = 4; // times a run's compute, to which its curve is carried on

function fitLines(run, unit) {
  const { x, y, fit } = run.scaling;
  const computes = x.filter((compute) => compute > 0);
  const describe = (i) => [`${figure(x[i] / unit[0], 3)} ${unit[1]}`, figure(y[i]), ""];
  const points = { run, x, y, style: "scatter", describe };
  if (!fit) return computes.length ? [points] : [];
  const curve = (from, to, style) => {
    const along = Array.from({ length: 80 }, (_, i) => from * (to / from) ** (i / 79));
    const reward = (c) => fit.start + (fit.ceiling[0] - fit.start) / (1 + (fit.middle[0] / c) ** fit.exponent[0]);
    return { run, x: along, y: along.map(reward), style };
  };
  return [points, curve(computes[0], x.at(-1), "fitted"), curve(x.at(-1), BEYOND * x.at(-1), "forecast")];
}

function fitRow(run, unit) {
  const { series, count, fit, refusal } = run.scaling;
  const cell = ([value, low, high], size = 1) =>
    html("td", {}, html("b", {}, figure(value / size, 3)), html("small", {}, `${figure(low / size, 3)} to ${figure(high / size, 3)}`));
  const source = series && [series === "reward" ? "training reward" : "held-out reward", html("small", {}, counted(count, "point"))];
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, named(run)),
    html("td", {}, source ?? "–"),
    fit
      ? [html("td", {}, figure(fit.start, 3)), cell(fit.ceiling), cell(fit.exponent), cell(fit.middle, unit[0])]
      : html("td", { colspan: 4, class: "refusal" }, html("b", {}, "No fit. "), refusal),
  );
}

function showScaling() {
  const scored = visibleRuns().filter((run) => run.scaling.series);
  if (!scored.length) return put(byId("fits"), html("div", { class: "card" }, empty("No chosen run has logged a reward.")));
  const [size, name] = unitFor(extent(scored.map((run) => run.scaling.x))[1]);
  const unit = [size, `device-${name}`];
  const lines = scored.flatMap((run) => fitLines(run, unit));
  const sub = (letter, index, rest) => [letter, html("sub", {}, index), rest];
  const headings = ["Run", "Fitted to", sub("R", "0"), "A", "B", sub("C", "mid", `, ${unit[1]}`)];
  const caption = html("figcaption", {}, html("h3", {}, `reward against compute, in ${unit[1]}`));
  put(
    byId("fits"),
    lines.length > 0 &&
      html("figure", { class: "card" }, caption, chart({ label: "reward against compute", lines, logX: true, unit: [size, ""] })),
    html("div", { class: "card" }, table(headings, visibleRuns().map((run) => fitRow(run, unit)))),
  );
}
