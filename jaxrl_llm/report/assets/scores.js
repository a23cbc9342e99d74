// Each run's held-out score, and the differences between groups of seeds.

function scoreCell(score) {
  if (!score) return html("td", {}, "–");
  const interval = score.low != null && `${figure(score.low, 3)} to ${figure(score.high, 3)}`;
  const value = score.value == null ? "not finite" : figure(score.value);
  const details = [`step ${whole(score.step)}`, interval].filter(Boolean).join(" · ");
  return html("td", { class: "number" }, html("b", {}, value), html("small", {}, details));
}

function scoreRow(run) {
  const about = [seedGroups.length > 1 && run.group.name, `seed ${run.seed}`, !run.finished && "unfinished"];
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, named(run)),
    [run.scores?.final, run.scores?.best, run.scores?.first].map(scoreCell),
    html("td", {}, run.scores?.metric ?? "–"),
    html("td", { class: "about" }, about.filter(Boolean).join(" · ")),
  );
}

function differenceRow({ first, second, metric, scores, value, interval, verdict, basis }) {
  const side = (name, score) =>
    html("td", { class: "about" }, named(groupNamed(name)), html("small", {}, `mean ${figure(score)}`));
  const ends = interval ? `${signed(interval[0])} to ${signed(interval[1])}` : "no interval";
  return html(
    "tr",
    {},
    side(second, scores[1]),
    side(first, scores[0]),
    html("td", {}, metric),
    html("td", { class: "number" }, html("b", {}, signed(value)), html("small", {}, ends)),
    html("td", { class: "verdict" }, html("b", {}, verdict), html("small", {}, basis)),
  );
}

function showScores() {
  const chosen = visibleRuns();
  const scored = chosen.some((run) => run.scores);
  const nothing = chosen.length ? "No chosen run has a held-out score. A run has one if data.eval is set." : "No run is chosen.";
  const headings = ["Run", "Final", "Best", "First", "Score", "Settings"];
  put(byId("finals"), scored ? table(headings, chosen.map(scoreRow)) : empty(nothing));
  const caution = "The best step was picked on the same rows that score it, so its score is too good on average.";
  put(byId("finals-note"), scored && `Ranges are 95% intervals over the held-out rows of one run. ${caution}`);

  const isShown = (name) => groupNamed(name).runs.some((run) => run.visible);
  const differences = report.differences.filter(({ first, second }) => isShown(first) && isShown(second));
  byId("paired").hidden = !differences.length;
  put(byId("paired"), table(["Group", "Against", "Score", "Difference", "Verdict"], differences.map(differenceRow)));
  const hidden = differences.length > 0 && chosen.length < runs.length && "The differences include the runs that are hidden.";
  put(byId("paired-note"), scored && chosen.length > 1 && [hidden, ...report.notes].filter(Boolean).join(" "));
}
