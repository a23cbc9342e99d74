// From values to pixels, and smoothing.

function extent(lists, keep = () => true) {
  let [low, high] = [Infinity, -Infinity];
  for (const list of lists) {
    for (const value of list ?? []) {
      if (value != null && keep(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  return low <= high ? [low, high] : [1, 1];
}

function roundTicks(low, high, count, least) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = Math.max(least, power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.7));
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function logTicks(low, high, count) {
  const [first, last] = [Math.floor(Math.log10(low)), Math.ceil(Math.log10(high))];
  const powers = Array.from({ length: last - first + 1 }, (_, i) => 10 ** (first + i));
  const factors = Math.log10(high / low) > Math.max(2, count / 3) ? [1] : [1, 2, 5];
  const ticks = powers.flatMap((power) => factors.map((f) => f * power)).filter((x) => low <= x && x <= high);
  return ticks.filter((_, i) => i % Math.ceil(ticks.length / (count + 2)) === 0);
}

// `pad` is a share of the range, and `least` the smallest gap between ticks.
function scale([low, high], [from, to], { log = false, pad = 0, least = 0 }) {
  const [forth, back] = log ? [Math.log, Math.exp] : [(x) => x, (x) => x];
  let [a, b] = [forth(low), forth(high)];
  const flat = b - a <= 1e-9 * Math.abs(b) + 1e-200;
  const room = flat ? Math.max(least, Math.abs(b) / 10) || 1 : (b - a) * pad;
  [a, b] = [a - room, b + room];
  return {
    at: (value) => from + ((forth(value) - a) / (b - a)) * (to - from),
    value: (pixel) => back(a + ((pixel - from) / (to - from)) * (b - a)),
    ticks(count) {
      const ticks = log ? logTicks(back(a), back(b), count) : [];
      return ticks.length > 1 ? ticks : roundTicks(back(a), back(b), count, least);
    },
  };
}

// The value at `x` on the straight line between its neighbours, or null if it has none. `xs` must be ascending.
function between(xs, values, x, log = false) {
  let [low, high] = [0, xs.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (xs[middle] < x) low = middle + 1;
    else high = middle;
  }
  if (xs[low] === x) return values[low];
  const [before, after] = [values[low - 1], values[low]];
  if (before == null || after == null || (log && Math.min(before, after) <= 0)) return null;
  const share = (x - xs[low - 1]) / (xs[low] - xs[low - 1]);
  return log ? before * (after / before) ** share : before + (after - before) * share;
}

// A mean whose weights fall off on both sides, by 1/e in `width` points. So it does not lag, as a running mean does.
function smoothed(values, width) {
  const decay = Math.exp(-1 / width);
  const sweep = (list) => {
    let [sum, weight] = [0, 0];
    return list.map((value) => [(sum = sum * decay + (value ?? 0)), (weight = weight * decay + (value == null ? 0 : 1))]);
  };
  const [before, after] = [sweep(values), sweep([...values].reverse()).reverse()];
  return values.map((value, i) =>
    value == null ? null : (before[i][0] + after[i][0] - value) / (before[i][1] + after[i][1] - 1),
  );
}
