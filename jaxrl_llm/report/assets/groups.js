// One run's logged groups, a step at a time.

const reading = { run: undefined, steps: [], step: Infinity, pattern: null };
const MOST_MARKS = 200; // in one text

function marked(text) {
  if (!reading.pattern) return text;
  const parts = text.split(reading.pattern); // the matches are at odd places
  const first = parts.slice(0, 2 * MOST_MARKS).map((part, i) => (i % 2 ? html("mark", {}, part) : part));
  return [first, parts.slice(2 * MOST_MARKS).join("")];
}

const isText = (piece) => typeof piece === "string";

// An image whose thumbnail the page lacks is shown by its name.
function picture(name) {
  const thumbnail = reading.run.thumbnails.get(name);
  if (!thumbnail) return html("span", { class: "tag" }, name);
  return html("img", { class: "thumbnail", src: `data:image/jpeg;base64,${thumbnail}`, alt: name, title: name });
}

function transcript(turns) {
  const content = (pieces) => pieces.flatMap((piece) => (isText(piece) ? marked(piece) : picture(piece.image)));
  const turn = ([role, ...pieces]) =>
    html("div", { class: "turn" }, role && html("span", { class: "role" }, role), html("div", { class: "text", dir: "auto" }, content(pieces)));
  return html("div", { class: "transcript" }, turns.map(turn));
}

function advantageCell(advantage, largest) {
  if (advantage == null) return html("div", { class: "advantage" }, "–");
  const style = { width: `${(50 * Math.abs(advantage)) / (largest || 1)}%` };
  const bar = html("span", { class: "track" }, html("i", { class: advantage < 0 ? "down" : "up", style }));
  return html("div", { class: "advantage" }, signed(advantage), bar);
}

function groupCard(group, run, largest) {
  const has = (key) => group.responses.some((response) => response[key] != null);
  const given = !run.curves.has("reward") && !group.responses.some((response) => response.scores.length);
  const [rewards, advantages] = [has("reward") || !given, has("advantage")];
  const responses = [...group.responses];
  if (byId("order").value === "reward") responses.sort((a, b) => (b.reward ?? -1e300) - (a.reward ?? -1e300));
  const tag = (kind, text) => html("span", { class: `tag ${kind}` }, text);
  const row = (response) =>
    html(
      "div",
      { class: response.kept ? "response" : "response dropped" },
      rewards && html("div", { class: "reward" }, figure(response.reward, 3)),
      advantages && advantageCell(response.advantage, largest),
      html(
        "div",
        { class: "said" },
        transcript(response.turns),
        html(
          "div",
          { class: "tags" },
          response.scores.length > 1 && response.scores.map(([name, score]) => tag("", `${name} ${figure(score, 3)}`)),
          response.notes.map(([name, note]) => tag("warning", `${name}: ${note}`)),
          response.truncated && tag("warning", "cut off"),
          !response.kept && tag("", "not trained on"),
        ),
      ),
    );
  const level = !given && responses.length > 1 && responses.every((r) => r.reward != null && r.reward === responses[0].reward);
  return html(
    "article",
    { class: "card group" },
    html("div", { class: "prompt" }, transcript(group.prompt), level && tag("warning", "equal rewards")),
    html(
      "div",
      { class: "response heading" },
      rewards && html("div", { class: "reward" }, given ? "Label" : "Reward"),
      advantages && html("div", { class: "advantage" }, "Advantage"),
      html("div", { class: "said" }, given ? "Response" : "Completion"),
    ),
    responses.map(row),
  );
}

function showStep() {
  const [{ run }, index] = [reading, Number(byId("step").value)];
  const { step, groups } = reading.steps[index];
  const [low, high] = extent(groups.map((group) => group.responses.map((response) => response.advantage)));
  put(byId("groups"), groups.map((group) => groupCard(group, run, Math.max(-low, high))));
  const held = run.samples.steps.find((each) => each.step === step).groups.length;
  const size = Math.max(Number(run.settings.get("batch_size")) || 0, held);
  const notes = [
    `Showing ${whole(groups.length)} of the ${counted(size, "group")} in a step of ${run.name}.`,
    held < size && "log.samples sets how many a run logs.",
    step <= run.fork?.step && `This step was taken before the fork, by ${run.fork.parent ?? run.fork.path}.`,
  ];
  put(byId("step-note"), notes.filter(Boolean).join(" "));
  put(byId("step-name"), `step ${whole(step)}`);
  byId("step").setAttribute("aria-valuetext", `step ${step}`);
  byId("earlier").setAttribute("aria-disabled", index === 0); // a disabled button would lose the focus
  byId("later").setAttribute("aria-disabled", index === reading.steps.length - 1);
}

// After a change of run or search, at the step nearest to the one that was last chosen.
function showGroups() {
  const chosen = visibleRuns();
  if (!reading.run?.visible) reading.run = chosen.find((run) => run.samples.steps.length) ?? chosen[0];
  put(byId("run"), chosen.map((run) => html("option", { value: run.index }, run.name)));
  byId("run").value = reading.run?.index;
  const { steps, logged } = reading.run?.samples ?? { steps: [], logged: {} };
  const query = byId("search").value;
  const pattern = (reading.pattern = query ? new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null);
  const says = (turns) => turns.some(([, ...pieces]) => pieces.some((piece) => isText(piece) && pattern.test(piece)));
  const matches = (group) => !pattern || says(group.prompt) || group.responses.some((response) => says(response.turns));
  reading.steps = steps.map(({ step, groups }) => ({ step, groups: groups.filter(matches) })).filter((s) => s.groups.length);

  const count = (list) => list.reduce((sum, { groups }) => sum + groups.length, 0);
  const notes = [
    query && `${whole(count(reading.steps))} of ${counted(count(steps), "group")} match, at ${counted(reading.steps.length, "step")}.`,
    count(steps) < logged.groups &&
      `This page holds ${whole(count(steps))} of the ${counted(logged.groups, "logged group")}, from ${whole(steps.length)} of ` +
        `${counted(logged.steps, "step")} spread over the run. The rest are in samples.jsonl.`,
  ];
  put(byId("groups-note"), notes.filter(Boolean).join(" "));
  byId("stepper").hidden = !reading.steps.length;
  if (!reading.steps.length) {
    const nothing = steps.length ? "No prompt or completion matches." : "This run has logged no groups. log.samples sets how many a step keeps.";
    put(byId("step-note"));
    return put(byId("groups"), html("div", { class: "card" }, empty(chosen.length ? nothing : "No run is chosen.")));
  }
  const numbers = reading.steps.map(({ step }) => step);
  byId("step").max = numbers.length - 1;
  byId("step").value = nearest(numbers, Math.min(reading.step, numbers.at(-1)));
  showStep();
}

function setUpGroups() {
  const move = (by) => () => {
    byId("step").value = Number(byId("step").value) + by;
    reading.step = reading.steps[byId("step").value].step;
    showStep();
  };
  [byId("earlier").onclick, byId("step").oninput, byId("later").onclick] = [-1, 0, 1].map(move);
  byId("order").onchange = byId("search").oninput = showGroups;
  byId("run").onchange = () => {
    reading.run = runs[byId("run").value];
    showGroups();
  };
}
