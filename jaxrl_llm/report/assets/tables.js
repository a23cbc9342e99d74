// Time by phase, and the settings.

const PHASES = ["generate", "score", "update", "other"];
const ALWAYS_DIFFERENT = ["output", "record.started"];

function showTimes() {
  const timed = visibleRuns().filter((run) => run.times);
  const length = (run) => PHASES.reduce((sum, phase) => sum + run.times.phases[phase], 0);
  const longest = Math.max(...timed.map(length));
  const bar = (run) =>
    PHASES.map((phase) => html("span", { class: phase, style: { width: `${(100 * run.times.phases[phase]) / longest}%` } }));
  const cell = (seconds, remark) =>
    html("td", { class: "number" }, seconds == null ? "–" : duration(seconds), remark && html("small", {}, remark));
  const rows = timed.map((run) => {
    const { phases, overlap, median, compilation, compiled, guessed, total, steps } = run.times;
    const remarks = [overlap && "its phases overlap", compilation == null && "every step compiled, so these include it"];
    return html(
      "tr",
      {},
      html("th", { scope: "row" }, named(run), remarks.map((remark) => remark && html("small", {}, remark))),
      cell(median),
      html("td", { class: "stretch" }, html("div", { class: "bar", "aria-hidden": true }, bar(run))),
      PHASES.map((phase) => cell(phases[phase])),
      cell(compilation, `${guessed ? "probably " : ""}in ${counted(compiled, "step")}`),
      cell(total, counted(steps, "step")),
    );
  });
  const key = PHASES.map((phase) => html("span", { class: "key" }, html("i", { class: phase }), phase));
  const headings = ["Run", "Median step", "By phase", ...key, "Compilation", "In all"];
  put(byId("times"), rows.length ? table(headings, rows) : empty("No chosen run has finished a step."));
  const notes = [
    rows.length && "A step and each phase are medians over the steps that compiled nothing, so they may not add up exactly.",
    rows.length && "Compilation is the time by which the other steps exceeded their neighbours. Start-up, evaluations and saving are left out.",
    timed.some((run) => run.times.guessed) && "Where a log does not count compilations, its first step and its slowest steps are taken to have compiled.",
    timed.some((run) => run.fork) && "A fork's times are those of its own steps.",
  ];
  put(byId("time-note"), notes.filter(Boolean).join(" "));
}

function showSettings() {
  const chosen = visibleRuns();
  const every = byId("same").checked || chosen.length === 1;
  const keys = [...new Set(chosen.flatMap((run) => [...run.settings.keys()]))];
  const sections = [...new Set(keys.map((key) => key.split(".")[0]))];
  keys.sort((a, b) => sections.indexOf(a.split(".")[0]) - sections.indexOf(b.split(".")[0]));
  const rows = keys.flatMap((key) => {
    const values = chosen.map((run) => run.settings.get(key));
    const differs = new Set(values).size > 1 && !ALWAYS_DIFFERENT.includes(key);
    const cells = values.map((value) => html("td", { class: value === values[0] ? null : "changed" }, value ?? "–"));
    return differs || every ? [html("tr", { class: differs ? "differs" : null }, html("th", { scope: "row" }, key), cells)] : [];
  });
  byId("same").disabled = chosen.length < 2;
  const nothing = chosen.length ? "These runs have the same settings." : "No run is chosen.";
  put(byId("differences"), rows.length ? table(["Setting", ...chosen.map(named)], rows) : empty(nothing));
}
