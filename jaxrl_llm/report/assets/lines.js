// A metric's lines: one for each run, a fork's from its parent's, and a band for each group of seeds.

const FEWEST_SMOOTHED = 20;
const BY_POINT = ["x", "y", "trend", "min", "max", "low", "high", "step", "time", "from"];
const onTimeAxis = () => byId("axis").value === "time";
const drawn = (line) => line.trend ?? line.y;

function placeOf(line, i) {
  const steps = line.from ? `steps ${whole(line.from[i])} to ${whole(line.step[i])}` : `step ${whole(line.step[i])}`;
  return onTimeAxis() ? `${duration(line.time[i])}, ${steps}` : steps;
}

function describeRun(i) {
  const remarks = [
    this.low?.[i] != null && `95%: ${figure(this.low[i], 3)} to ${figure(this.high[i], 3)}`,
    this.min?.[i] != null && `from ${figure(this.min[i])} to ${figure(this.max[i])}`,
    !this.min && this.trend?.[i] != null && `smoothed ${figure(this.trend[i], 3)}`,
    this.nulls.includes(i) && "not finite",
    this.step[i] <= this.run.fork?.step && "before the fork",
  ];
  return [placeOf(this, i), figure(this.y[i]), remarks.filter(Boolean).join(", ")];
}

// `span` is the longest run's steps, so that all runs are smoothed over as many.
function lineOf(run, name, span) {
  const curve = run.curves.get(name);
  const width = (Number(byId("smoothing").value) ** 2 * (span / 12) * curve.y.length) / curve.step.at(-1);
  const smooth = width > 0 && curve.y.length >= FEWEST_SMOOTHED && !name.startsWith("eval/");
  const trend = smooth ? smoothed(curve.y, width) : undefined;
  return { ...curve, run, x: curve[byId("axis").value], trend, describe: describeRun };
}

function sliced(line, from, to = Infinity) {
  const lists = BY_POINT.filter((key) => line[key]).map((key) => [key, line[key].slice(from, to)]);
  const nulls = line.nulls.filter((i) => from <= i && i < to).map((i) => i - from);
  return { ...line, ...Object.fromEntries(lists), nulls };
}

// A fork's log begins with a copy of its parent's. Returns the fork's own line, and the copy if the parent is not drawn.
function branch(line, wholeLines) {
  const last = line.run.fork ? line.step.findLastIndex((step) => step <= line.run.fork.step) : -1;
  if (last < 0) return { own: line };
  const own = { ...sliced(line, last), branches: true, partial: true };
  const parent = wholeLines.find(({ run }) => run.name === line.run.fork.parent);
  if (!parent) return { own, inherited: { ...sliced(line, 0, last + 1), style: "inherited", partial: true } };
  // Smoothing looks ahead, so the two trends would not otherwise meet.
  if (own.trend) own.trend[0] = between(parent.step, drawn(parent), own.step[0]) ?? own.trend[0];
  return { own };
}

// The mean and the range of the seeds' lines, over the steps that all of them cover. Null if they share no step.
function bandOf(group, seeds) {
  const [from, to] = [Math.max(...seeds.map(({ step }) => step[0])), Math.min(...seeds.map(({ step }) => step.at(-1)))];
  const step = seeds[0].step.filter((each) => from <= each && each <= to);
  if (!step.length) return null;
  const mean = (...values) => values.reduce((sum, value) => sum + value) / values.length;
  const over = (valuesOf, combine) =>
    step.map((each) => {
      const values = seeds.map((line) => between(line.step, valuesOf(line), each));
      return values.includes(null) ? null : combine(...values);
    });
  const [y, lowest, highest] = [mean, Math.min, Math.max].map((combine) => over((line) => line.y, combine));
  const time = over((line) => line.time, mean);
  const range = (i) => (y[i] == null ? "not finite" : `from ${figure(lowest[i])} to ${figure(highest[i])}`);
  return {
    run: group,
    style: "seeds",
    repeated: true,
    partial: seeds[0].partial,
    x: onTimeAxis() ? time : step,
    y: over(drawn, mean),
    low: over(drawn, Math.min),
    high: over(drawn, Math.max),
    lastStep: step.at(-1),
    describe: (i) => [placeOf({ step, time }, i), figure(y[i]), `mean of ${seeds.length} seeds, ${range(i)}`],
  };
}

// A seed's line inside its band is faint, and is read out only where it goes on past the band.
function inBand(line, band) {
  const beyond = line.step.findIndex((step) => step > band.lastStep);
  const bare = { style: "seed", low: null, high: null };
  const faint = { ...line, ...bare, y: drawn(line), unsmoothed: line.y, trend: null, describe: null };
  if (beyond < 0) return [faint];
  return [faint, { ...sliced(line, beyond), ...bare, partial: true, repeated: true, branches: false }];
}

function linesOf(name) {
  const having = visibleRuns().filter((run) => run.curves.has(name));
  const wholeLines = having.map((run) => lineOf(run, name, Math.max(...having.map(({ step }) => step))));
  const branched = wholeLines.map((line) => branch(line, wholeLines));
  const lines = seedGroups.flatMap((group) => {
    const own = branched.map(({ own }) => own).filter(({ run }) => run.group === group);
    const seeds = own.filter(({ run }) => group.runs.includes(run));
    const band = byId("bands").checked && seeds.length > 1 && bandOf(group, seeds);
    return band ? [...own.flatMap((line) => (seeds.includes(line) ? inBand(line, band) : line)), band] : own;
  });
  return [...branched.flatMap(({ inherited }) => inherited ?? []), ...lines];
}
