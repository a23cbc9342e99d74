// The list of runs, which governs every section.

function showAll() {
  paint();
  for (const run of runs) {
    run.box.checked = run.visible;
    put(run.label, named(run));
  }
  document.documentElement.style.colorScheme = byId("theme").value;
  for (const show of [showScores, showCurves, showGroups, showScaling, showTimes, showSettings]) show();
}

function choose(isVisible) {
  for (const run of runs) run.visible = isVisible(run);
  showAll();
}

function showAddress() {
  readAddress();
  showAll();
}

function highlight(run) {
  const own = [run?.index, run?.group.index].map(String);
  for (const mark of document.querySelectorAll("[data-run]")) {
    mark.classList.toggle("faded", Boolean(run?.visible) && !own.includes(mark.dataset.run));
  }
}

function runItem(run) {
  run.box = html("input", { type: "checkbox", onchange: () => choose((each) => each.box.checked) });
  run.label = html("span");
  const origin = run.fork && `fork of ${run.fork.parent ?? run.fork.path} at step ${whole(run.fork.step)}`;
  const planned = Number(run.settings.get("steps"));
  const progress = run.step < planned ? `step ${whole(run.step)} of ${whole(planned)}` : counted(run.step, "step");
  const about = [run.settings.get("method.name") ?? run.settings.get("method"), progress, origin].filter(Boolean).join(" · ");
  return html(
    "li",
    { onmouseenter: () => highlight(run), onmouseleave: () => highlight(null) },
    html("label", {}, run.box, html("span", {}, run.label, html("small", {}, about))),
    html("button", { class: "link", "aria-label": `Only ${run.name}`, onclick: () => choose((each) => each === run) }, "only"),
  );
}

function notices(run) {
  const damage = [[run.damaged, "metrics.jsonl"], [run.samples.damaged, "samples.jsonl"]].filter(([count]) => count);
  const texts = [
    ...damage.map(([count, log]) => `left out ${counted(count, "damaged line")} of ${log}.`),
    ...run.edits.map(([step, names]) => `the code of ${names} was edited before step ${step}.`),
  ];
  return texts.map((text) => html("p", {}, html("bdi", {}, run.name), `: ${text}`));
}

document.title = `${runs.length > 3 ? counted(runs.length, "run") : runs.map((run) => run.name).join(", ")} · jaxrl-llm report`;
put(byId("runs"), runs.map(runItem));
put(byId("notices"), runs.map(notices));
put(byId("written"), `Written ${report.written} by version ${report.version}.`);
byId("all").onclick = () => choose(() => true);
byId("same").onchange = showSettings;
byId("bands").onchange = showAll;
byId("theme").onchange = ({ target }) => (document.documentElement.style.colorScheme = target.value);
setUpCurves();
setUpGroups();
keepAddress();
window.onhashchange = showAddress;
showAddress();
