// One chart, which reads out its values under the pointer or the arrow keys.
//
// A line has `run`, `x` and `y`, and may have: `trend`, drawn over a faint `y`; `min` and `max`, where a point stands
// for several; `low` and `high`, an interval; `nulls`, the places of values that were not finite; `style`, a class;
// `describe(i)`, which gives a point's readout as [place, value, remark]; `partial`, if it is not read out beyond its
// own ends; `branches`, if its first point is a fork; `unsmoothed`, the logged values where `y` is not those; and
// `repeated`, if other lines hold its values too.
//
// `zoom` is optional. It has `range()`, the ends of the x axis; `to(ends)`; and `by(factor, centre, shift)`.

const MARGIN = { top: 10, right: 14, bottom: 24 };
const sizeOf = (plot) => `${plot.clientWidth}x${plot.clientHeight}`;
// The observer also reports a plot that is already drawn at its size. Drawing it again would erase its readout.
const resizing = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.drawnSize !== sizeOf(target)) target.redraw();
});
let clips = 0;

// Returns the plot, and the note that must follow it.
function chart(options) {
  const plot = html("div", { class: "plot", tabindex: 0, role: "group", "aria-label": options.label });
  plot.redraw = () => {
    if (!plot.isConnected) resizing.unobserve(plot);
    else if (plot.clientWidth) draw(plot, options);
  };
  resizing.observe(plot); // which calls it once it has a size
  return [plot, html("p", { class: "omitted", role: "status" })];
}

function draw(plot, { lines, logX, logY, unit = [1, ""], wholeX, zoom }) {
  const [width, height] = [plot.clientWidth, plot.clientHeight];
  plot.drawnSize = sizeOf(plot);
  const [left, right] = zoom?.range() ?? extent(lines.map((line) => line.x), (x) => !logX || x > 0);
  const inside = (x) => left <= x && x <= right;
  const drawable = (y) => y != null && (!logY || y > 0);
  // A line that crosses an edge counts with its height there, so that it shows even with no point inside.
  const inView = (line, values) => [
    ...values.filter((_, i) => inside(line.x[i])),
    ...[left, right].map((edge) => between(line.x, values, edge, logY)),
  ];
  const heights = lines.flatMap((line) =>
    ["y", "trend", "min", "max", "low", "high"].filter((key) => line[key]).map((key) => inView(line, line[key])),
  );
  const floor = height - MARGIN.bottom;
  const y = scale(extent(heights, drawable), [floor, MARGIN.top], { log: logY, pad: 0.06 });
  const rows = y.ticks(Math.max(4, height / 55)).map((tick) => [y.at(tick), figure(tick, 6)]);
  const start = 12 + 6.6 * Math.max(3, ...rows.map(([, text]) => text.length));
  const ends = [left / unit[0], right / unit[0]];
  const x = scale(ends, [start + 4, width - MARGIN.right], { log: logX, least: wholeX ? 1 : 0 });
  const across = (value) => x.at(value / unit[0]);
  const columns = x.ticks(Math.max(2, width / 115)).filter((tick) => tick >= 0);
  const point = (a, b) =>
    drawable(b) && Number.isFinite(across(a)) ? `${across(a).toFixed(1)} ${y.at(b).toFixed(1)}` : null;
  const lowPoint = (a, b) => (b == null || drawable(b) ? point(a, b) : `${across(a).toFixed(1)} ${floor}`);

  const clip = `clip${clips++}`;
  const cursor = svg("g", { class: "cursor" });
  const picture = svg(
    "svg",
    { width, height, "aria-hidden": true },
    svg("clipPath", { id: clip }, svg("rect", { x: start, width: Math.max(width - start - 8, 0), height: floor })),
    rows.map(([at, text]) => [
      svg("path", { class: "grid", d: `M${start} ${at}H${width - MARGIN.right}` }),
      svg("text", { x: start - 6, y: at + 4, "text-anchor": "end" }, text),
    ]),
    columns.map((tick) => {
      const [at, text] = [x.at(tick), `${figure(tick, 6)} ${unit[1]}`.trim()];
      const label = { x: Math.min(at, width - 3.4 * text.length), y: height - 5, "text-anchor": "middle" };
      return [svg("path", { class: "axis", d: `M${at} ${floor}v4` }), svg("text", label, text)];
    }),
    svg("path", { class: "axis", d: `M${start} ${floor}H${width - MARGIN.right}` }),
    svg("g", { "clip-path": `url(#${clip})` }, lines.map((line) => marks(line, point, lowPoint, across))),
    cursor,
  );
  const readout = html("div", { class: "readout", "aria-live": "polite" });
  put(plot, picture, readout);
  put(plot.nextSibling, omissions(lines, inside, logX, logY));
  const value = (pixel) => x.value(pixel) * unit[0];
  listen(plot, { lines: lines.filter((line) => line.describe), inside, across, value, point, floor, cursor, readout, zoom });
}

// Says how many points a log axis cannot place.
function omissions(lines, inside, logX, logY) {
  const isLost = (line, i) => {
    const lowest = (line.min ?? line.unsmoothed ?? line.y)[i];
    return (logX && line.x[i] <= 0) || (logY && inside(line.x[i]) && lowest != null && lowest <= 0);
  };
  const lost = lines.filter((line) => !line.repeated).flatMap((line) => line.x.filter((_, i) => isLost(line, i)));
  return lost.length > 0 && `The log axis leaves out ${counted(lost.length, "point")} at or below 0.`;
}

// `lowPoint` places the lower edge of a band, which runs along the floor where a log axis cannot place it.
function marks(line, point, lowPoint, across) {
  const points = (values, place = point) => line.x.map((x, i) => place(x, values[i]));
  const stroke = (list) => list.map((at, i) => (at ? (list[i - 1] ? `L${at}` : `M${at}h0`) : "")).join("");
  const path = (kind, d, more) => svg("path", { class: kind, d, ...more });
  const band = (kind, low, high) => {
    const [below, above] = [points(low, lowPoint), points(high)];
    const both = (list) => list.filter((_, i) => below[i] && above[i]);
    const outline = [...both(below), ...both(above).reverse()];
    return outline.length ? path(kind, `M${outline.join("L")}Z`) : null;
  };
  const main = points(line.trend ?? line.y);
  const dotted = line.style === "scatter" || ((!line.style || line.style === "seeds") && line.x.length <= 25);
  const dots = main.filter((at, i) => at && (dotted || !(main[i - 1] || main[i + 1])));
  return svg(
    "g",
    { class: line.style, ...ink(line.run) },
    line.low && band(line.x.length > 1 ? "interval" : "interval alone", line.low, line.high),
    line.min ? band("envelope", line.min, line.max) : line.trend && path("raw", stroke(points(line.y))),
    line.style !== "scatter" && path("line", stroke(main), { "stroke-dasharray": line.run.dashes }),
    dots.length > 0 && path("dots", dots.map((at) => `M${at}h0`).join("")),
    line.branches && main[0] && path("fork", `M${main[0]}m0-5l5 5-5 5-5-5Z`),
    line.nulls?.length > 0 && path("nulls", line.nulls.map((i) => `M${across(line.x[i]) - 3} 2l6 6m0-6l-6 6`).join("")),
  );
}

function listen(plot, { lines, inside, across, value, point, floor, cursor, readout, zoom }) {
  const places = [...new Set(lines.flatMap((line) => line.x))].sort((a, b) => a - b);
  const middle = value(plot.clientWidth / 2);
  const stops = places.some(inside) ? places.filter(inside) : places.slice(nearest(places, middle)).slice(0, 1);
  const pixels = stops.map(across);
  const pixel = (event) => event.clientX - plot.getBoundingClientRect().left;
  let [current, anchor] = [plot.place == null ? stops.length - 1 : nearest(stops, plot.place), null];

  function show(index) {
    if (!stops.length) return;
    current = Math.max(0, Math.min(index, stops.length - 1));
    plot.place = stops[current]; // which outlives a redraw
    const covers = (line) => !line.partial || (line.x[0] <= plot.place && plot.place <= line.x.at(-1));
    const found = lines.filter(covers).map((line) => [line, nearest(line.x, plot.place)]);
    const heading = found.find(([line, i]) => line.x[i] === stops[current]);
    const place = heading[0].describe(heading[1])[0];
    found.sort(([a, i], [b, j]) => (b.y[j] ?? -1e300) - (a.y[i] ?? -1e300));
    put(
      cursor,
      inside(plot.place) && svg("path", { class: "axis", d: `M${pixels[current]} ${MARGIN.top}V${floor}` }),
      found.map(([line, i]) => {
        const at = inside(line.x[i]) && point(line.x[i], line.y[i]);
        return at && svg("path", { class: "dots", d: `M${at}h0`, ...ink(line.run) });
      }),
    );
    const rows = found.map(([line, i]) => {
      const [own, text, remark] = line.describe(i);
      const remarks = [remark, own !== place && `at ${own}`].filter(Boolean).join(", ");
      return [named(line.run), html("b", {}, text), html("small", {}, remarks)];
    });
    put(readout, html("header", {}, place), rows);
    const [box, room] = [plot.getBoundingClientRect(), document.documentElement.clientWidth];
    const at = Math.max(0, Math.min(pixels[current], box.width));
    const fits = box.left + at + 20 + readout.offsetWidth < room;
    const wanted = fits ? at + 14 : at - 14 - readout.offsetWidth;
    readout.style.left = `${Math.max(wanted, 4 - box.left)}px`;
  }

  function hide() {
    put(cursor);
    put(readout).style.left = "0";
  }

  // A mouse or a finger that moves this far across the chart selects a range. Less than that reads a value.
  const isDrag = (event) => anchor != null && Math.abs(pixel(event) - anchor) > 8;
  plot.onpointerdown = (event) => {
    plot.onpointermove(event);
    if (event.button || !event.isPrimary || !zoom) return;
    anchor = pixel(event);
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointermove = (event) => {
    if (!isDrag(event)) return show(nearest(pixels, pixel(event)));
    hide();
    const box = { x: Math.min(anchor, pixel(event)), width: Math.abs(anchor - pixel(event)), height: floor };
    put(cursor, svg("rect", box));
  };
  plot.onpointerup = (event) => {
    if (isDrag(event)) zoom.to([anchor, pixel(event)].sort((a, b) => a - b).map(value));
    anchor = null;
  };
  plot.onpointercancel = () => {
    anchor = null; // the finger is scrolling the page
    hide();
  };
  plot.ondblclick = () => zoom?.to(null);
  plot.onpointerleave = (event) => event.pointerType === "mouse" && hide();
  plot.onblur = hide;
  plot.onfocus = () => plot.matches(":focus-visible") && show(current);
  plot.onkeydown = (event) => {
    if (event.altKey || event.metaKey || event.ctrlKey) return;
    const stride = event.shiftKey ? Math.ceil(stops.length / 20) : 1;
    const centre = inside(stops[current]) ? stops[current] : undefined;
    const moving = {
      ArrowLeft: () => show(current - stride),
      ArrowRight: () => show(current + stride),
      Home: () => show(0),
      End: () => show(Infinity),
      Escape: hide,
    };
    const zooming = zoom && {
      "+": () => zoom.by(0.5, centre),
      "=": () => zoom.by(0.5, centre),
      "-": () => zoom.by(2, centre),
      "<": () => zoom.by(1, centre, -0.5),
      ">": () => zoom.by(1, centre, 0.5),
      0: () => zoom.to(null),
    };
    const action = { ...moving, ...zooming }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  };
}
