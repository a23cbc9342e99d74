// The view's state, kept in the URL's fragment so that Back, reload and a copied link all show the same thing.
//
// Runs are named, not numbered, since the report may be written again with other runs. Anything unknown is ignored.

const CONTROLS = ["axis", "smoothing", "bands", "filter", "order", "search", "same", "theme"];
const settingOf = (control) => (control.type === "checkbox" ? String(control.checked) : control.value);
const DEFAULTS = new Map(CONTROLS.map((id) => [id, settingOf(byId(id))]));
let saving;

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const [id, usual] of DEFAULTS) {
    const control = byId(id);
    const setting = given.get(id) ?? usual;
    if (control.type === "checkbox") control.checked = setting === "true";
    else control.value = setting;
    if (control.selectedIndex === -1) control.value = usual;
  }
  for (const run of runs) run.visible = !given.getAll("hide").includes(run.name);
  const number = (key) => Number.parseFloat(given.get(key));
  view.family = FAMILIES.has(given.get("family")) ? given.get("family") : "main";
  view.range = number("from") < number("to") ? [number("from"), number("to")] : null;
  view.log = new Set(given.getAll("log"));
  view.wide = new Set(given.getAll("wide"));
  reading.run = runs.find((run) => run.name === given.get("run"));
  reading.step = Number.isNaN(number("step")) ? Infinity : number("step");
}

function writeAddress() {
  const entries = [
    ["run", reading.run?.name],
    ["step", Number.isFinite(reading.step) ? reading.step : null],
    ...runs.filter((run) => !run.visible).map((run) => ["hide", run.name]),
    ["family", view.family === "main" ? null : view.family],
    ["from", view.range?.[0]],
    ["to", view.range?.[1]],
    ...["log", "wide"].flatMap((key) => [...view[key]].map((name) => [key, name])),
    ...CONTROLS.map((id) => [id, settingOf(byId(id))]).filter(([id, setting]) => setting !== DEFAULTS.get(id)),
  ];
  history.replaceState(null, "", `#${new URLSearchParams(entries.filter(([, value]) => value != null))}`);
}

// Browsers limit how often the URL may change, so it is written once the user pauses.
function keepAddress() {
  for (const kind of ["click", "dblclick", "input", "change", "keydown", "pointerup"]) {
    document.addEventListener(kind, () => {
      clearTimeout(saving);
      saving = setTimeout(writeAddress, 100);
    });
  }
  // The browser would otherwise put back the controls' old values, and not redraw what they control.
  for (const control of document.querySelectorAll("input, select")) control.autocomplete = "off";
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault(); // following the link would replace the fragment
      const section = document.querySelector(link.hash);
      section.focus({ preventScroll: true });
      section.scrollIntoView();
    };
  }
}
