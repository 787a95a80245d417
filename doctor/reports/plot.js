
// A series is { name, kind, joined, points: [{ x, y, label }] }, and its kind is a class in page.css.
function drawPlot(title, xName, series, gate) {
  const points = series.flatMap((one) => one.points);
  if (points.length < 2) return;
  const shape = (tag, attributes, ...children) => {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
    element.append(...children);
    return element;
  };
  const [width, height, left, right, top, bottom] = [900, 400, 55, 230, 15, 45];
  // Paths in full precision lie above 100 dB, where they would flatten the rest.
  const tens = (value) => 10 * Math.ceil(value / 10);
  const values = points.map((point) => point.y);
  const most = tens(Math.max(Math.min(60, Math.max(...values) + 1), (gate || 0) + 10));
  const least = Math.min(...values) < 0 ? -10 : 0;
  const clipped = (value) => Math.min(Math.max(value, least), most);
  const xMost = Math.max(...points.map((point) => point.x)) * 1.05;
  const x = (value) => left + (value / xMost) * (width - left - right);
  const y = (value) => height - bottom - ((clipped(value) - least) / (most - least)) * (height - top - bottom);
  const ticks = (end) => {
    const power = 10 ** Math.floor(Math.log10(end / 4));
    const step = power * [5, 2, 1].find((factor) => factor * power <= end / 4);
    return Array.from({ length: Math.floor(end / step) + 1 }, (_, number) => Number((number * step).toPrecision(3)));
  };
  const text = (x, y, words, anchor = "middle") => shape("text", { x, y, "text-anchor": anchor }, words);
  const rule = (kind, x1, y1, x2, y2) => shape("line", { class: kind, x1, y1, x2, y2 });
  const plot = shape("svg", { class: "plot", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    ...ticks(xMost).flatMap((tick) => [rule("tick", x(tick), y(least), x(tick), y(most)), text(x(tick), y(least) + 16, `${tick}`)]),
    ...unique([least, ...ticks(most)]).flatMap((tick) => [rule("tick", x(0), y(tick), x(xMost), y(tick)),
      text(left - 6, y(tick) + 4, `${tick}${tick === most && Math.max(...values) > most ? "+" : ""} dB`, "end")]),
    text(x(xMost / 2), height - 8, xName));
  if (gate) plot.append(rule("gate", x(0), y(gate), x(xMost), y(gate)), text(x(0) + 6, y(gate) - 5, `asked for: ${gate} dB`, "start"));
  // No label may cover another, a point, or the gate's words.
  const placed = points.map((point) => ({ x: x(point.x) - 5, y: y(point.y) + 3, width: 10 }));
  if (gate) placed.push({ x: x(0) + 6, y: y(gate) - 5, width: 100 });
  for (const one of series) {
    const line = one.points.map((point) => `${x(point.x)},${y(point.y)}`).join(" ");
    if (one.joined) plot.append(shape("polyline", { class: one.kind, points: line }));
    for (const point of one.points) {
      const hint = shape("title", {}, `${point.label}: ${point.x.toPrecision(3)}, ${point.y} dB`);
      plot.append(shape("circle", { class: one.kind, cx: x(point.x), cy: y(point.y), r: 5 }, hint));
      const label = { x: x(point.x) + 8, y: y(point.y) + 12, width: 6 * point.label.length, words: point.label };
      const meets = (other) => Math.abs(other.y - label.y) < 12 && other.x < label.x + label.width && label.x < other.x + other.width;
      if (placed.some((other) => meets(other) && other.words === point.label)) continue;
      while (placed.some(meets)) label.y += 12;
      placed.push(label);
      plot.append(rule("tick", x(point.x), y(point.y), label.x, label.y - 4), text(label.x, label.y, point.label, "start"));
    }
  }
  const legend = series.filter((one) => one.points.length).map((one) => el("span", { className: `key ${one.kind}` }, `● ${one.name} `));
  main.append(el("h2", {}, title), el("p", {}, legend), plot);
}

function drawPlots() {
  const gate = report.goal && report.goal.snr_db;
  for (const component of unique(report.paths.map((path) => path.component))) {
    const own = report.paths.filter((path) => path.component === component);
    const where = component ? `: ${component}` : "";
    const pointsOf = (keep) => own.filter((path) => path.speedup && path.snr_db !== null && keep(path))
      .map((path) => ({ x: path.speedup, y: path.snr_db, label: path.id.slice(component ? component.length + 1 : 0) }));
    drawPlot(`Speed against fidelity${where}`, "speed-up over the original", [
      { name: "chosen", kind: "won", points: pointsOf((path) => path.artifact) },
      { name: "right", kind: "passed", points: pointsOf((path) => !path.artifact && path.status !== "wrong") },
      { name: "too inaccurate", kind: "missed", points: pointsOf((path) => path.status === "wrong") },
    ], gate);
    const recipes = own.flatMap((path) => path.recipes || []);
    const [unit, bytes] = recipes.some((recipe) => recipe.size_bytes >= 1e6) ? ["MB", 1e6] : ["kB", 1e3];
    const curve = (kind) => recipes.filter((recipe) => recipe.kind === kind).sort((one, other) => one.size_bytes - other.size_bytes)
      .map((recipe) => ({ x: recipe.size_bytes / bytes, y: recipe.snr_db, label: `${Number(recipe.bits.toFixed(2))} bits` }));
    drawPlot(`Size against fidelity${where}`, `size in ${unit}`, [
      { name: "uniform", kind: "missed", joined: true, points: curve("uniform") },
      { name: "mixed", kind: "passed", joined: true, points: curve("mixed") },
      { name: "chosen", kind: "won", points: curve("chosen") },
    ], gate);
  }
}
