"use strict";
const { report, marks, dtypes, paths } = JSON.parse(document.getElementById("data").textContent);
const main = document.getElementById("main");
const detail = document.getElementById("detail");

// Children that are strings become text nodes, so nothing from the report is parsed as HTML.
function el(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}
const unique = (values) => [...new Set(values)];
const faint = (text) => el("p", { className: "faint" }, text);

function drawHead() {
  const stacks = report.stacks || (report.environment ? { "": report.environment } : {});
  const lines = Object.entries(stacks).map(([name, found]) => {
    const packages = Object.entries(found.packages).map((pair) => pair.join(" "));
    const parts = [name, `Python ${found.python}`, found.system, found.cpu, ...found.gpus.map((gpu) => gpu.name), ...packages];
    return faint(parts.filter(Boolean).join(" · "));
  });
  const [headline, ...parts] = report.verdict.split("\n");
  const cached = report.cells.filter((cell) => cell.cached).length;
  document.getElementById("head").append(
    el("h1", {}, `${report.ok ? "✓" : "✗"} ${headline}`),
    ...parts.map((line) => el("p", {}, line)),
    ...(report.notes || []).map(faint),
    ...lines,
    cached ? faint(`${cached} of ${report.cells.length} cells are cached.`) : "",
    report.chosen && report.chosen.code ? el("pre", {}, report.chosen.code) : "",
  );
}

function drawFindings() {
  if (!report.findings.length) return;
  main.append(el("h2", {}, "Findings"));
  const wrong = new Set(report.cells.filter((cell) => cell.status === "wrong").map((cell) => cell.id));
  for (const finding of report.findings) {
    const advice = finding.fix.slice(0, finding.fix.length - finding.command.length);
    // A wrong result gives no error, so it is grave even where no path that was asked for has it.
    const isWrong = finding.evidence.some((id) => wrong.has(id));
    const kind = isWrong && finding.severity === "info" ? "wrong" : finding.severity;
    main.append(el("details", { className: `${kind}-finding`, open: finding.severity !== "info" },
      el("summary", {}, finding.title),
      finding.where?.length > 0 && el("p", {}, el("b", {}, "At: "), finding.where.map((at) => `${at.file}:${at.line}`).join(", ")),
      finding.log.length > 0 && el("pre", {}, finding.log.map((quote) => `Line ${quote.line}: ${quote.text}`).join("\n")),
      el("p", {}, finding.cause),
      finding.nodes.length > 0 && el("p", {}, el("b", {}, "Nodes: "), finding.nodes.join(", ")),
      el("p", {}, el("b", {}, "Fix: "), advice),
      finding.command && el("pre", {}, finding.command)));
  }
}

function drawPictures() {
  const pairs = report.pipeline?.pictures || [];
  const picture = (address, alt) => address.startsWith("data:image/png;") && el("img", { src: address, alt });
  drawList("Pictures from the same noise", ["original", "result"],
    pairs.map((pair) => [picture(pair.original, "original"), picture(pair.result, "result")]));
}

function drawList(title, head, rows) {
  if (!rows.length) return;
  const table = el("table", { className: "list" }, el("tr", {}, head.map((name) => el("th", {}, name))));
  for (const row of rows) table.append(el("tr", {}, row.map((value) => el("td", {}, value))));
  main.append(el("h2", {}, title), table);
}

function showCell(cell, button) {
  document.querySelectorAll(".picked").forEach((old) => old.classList.remove("picked"));
  button.classList.add("picked");
  const way = cell.fallback;
  const facts = [cell.stage && `stage: ${cell.stage}`, cell.runs_as && `runs as ${cell.runs_as}`,
    cell.error !== null && `relative error ${cell.error.toPrecision(2)}`, cell.cached && "cached"];
  detail.replaceChildren(
    el("button", { onclick: () => { detail.hidden = true; } }, "Close"),
    el("p", {}, el("b", {}, [cell.id, cell.stack].filter(Boolean).join(" on ")), ` is ${cell.status}`),
    faint(facts.filter(Boolean).join(" · ")),
    cell.message ? el("pre", {}, cell.message) : "",
    way ? el("p", {}, el("b", {}, "Fallback: "), `${way.summary} (${way.verified ? "checked" : "converts; not run"})`) : "",
    faint(`For a bug report: doctor reproduce ${cell.id}`));
  detail.hidden = false;
}

function drawGrid(grid, cells) {
  const placeOf = (cell) => [`${cell.backend}/${cell.device}`, cell.stack].filter(Boolean).join(" ");
  const rowOf = (cell) => cell.id.split("/").pop();
  const byKey = new Map(cells.map((cell) => [`${placeOf(cell)}|${cell.dtype}|${rowOf(cell)}`, cell]));
  const places = unique(cells.map(placeOf)).map((place) => {
    const present = new Set(cells.filter((cell) => placeOf(cell) === place).map((cell) => cell.dtype));
    return { place, columns: Object.keys(dtypes).filter((dtype) => present.has(dtype)) };
  });
  const across = (tag, content) => places.flatMap(({ place, columns }) =>
    columns.map((dtype, position) => el(tag, { className: position ? "" : "first" }, content(place, dtype))));
  const button = (cell) => cell && el("button", {
    className: cell.status, title: `${cell.id}: ${cell.status}`, onclick: (event) => showCell(cell, event.target),
  }, marks[cell.status]);
  grid.replaceChildren(
    el("thead", {},
      el("tr", {}, el("th", {}), places.map(({ place, columns }) => el("th", { colSpan: columns.length, className: "first" }, place))),
      el("tr", {}, el("th", {}), across("th", (_, dtype) => dtypes[dtype]))),
    el("tbody", {}, unique(cells.map(rowOf)).map((op) =>
      el("tr", {}, el("th", {}, op), across("td", (place, dtype) => button(byKey.get(`${place}|${dtype}|${op}`)))))));
}

function drawMatrix() {
  if (!report.cells.length) return;
  const grid = el("table", { id: "grid" });
  const shown = el("span", { id: "shown", className: "faint" });
  const search = el("input", { id: "op", type: "search", placeholder: "name", oninput: update });
  const fields = ["stack", "backend", "device", "dtype", "status"].filter((field) => report.cells[0][field]);
  const menus = fields.map((field) => el("select", { id: field, onchange: update }, el("option", { value: "" }, "all"),
    unique(report.cells.map((cell) => cell[field])).map((value) => el("option", { value }, value))));
  function update() {
    const word = search.value.trim().toLowerCase();
    const cells = report.cells.filter((cell) =>
      cell.id.split("/").pop().includes(word) && menus.every((menu) => !menu.value || cell[menu.id] === menu.value));
    shown.textContent = `${cells.length} of ${report.cells.length} cells`;
    drawGrid(grid, cells);
  }
  const statuses = Object.keys(marks).filter((status) => report.cells.some((cell) => cell.status === status));
  main.append(
    el("h2", {}, "Matrix"),
    el("div", { id: "filters" }, [search, ...menus].map((control) => el("label", {}, `${control.id} `, control)), shown),
    el("div", { id: "legend" }, statuses.map((status) => el("span", { className: status }, `${marks[status]} ${status}`)),
      el("span", { className: "blank" }, "blank: not run, as the op has no such form or was not asked for")),
    grid);
  update();
}

drawHead();
const placesOf = (repair) => [...(repair.where || []).slice(0, 1).map((one) => `${one.file}:${one.line}`), ...repair.nodes];
drawList("Repairs", ["change", "nodes"], (report.repairs || []).map((repair) => [repair.summary, placesOf(repair).join(", ")]));
drawFindings();
drawPictures();
drawList("Versions", ["package", "old", "new"],
  Object.entries(report.versions || {}).map(([name, pair]) => [name, pair.old || "absent", pair.new || "absent"]));
drawList("Changes", ["what", "change", "old", "new", "message"], (report.changes || []).map((change) =>
  [change.id, change.kind, change.old || "not run", change.new || "not run", [change.message, ...Object.entries(change.versions || {}).map(
    ([name, pair]) => `${name} ${pair.old || "absent"} → ${pair.new || "absent"}`)].filter(Boolean).join("; ")]));
drawList("Releases", ["release", "status", "build"],
  (report.history || []).map((row) => [row.release, row.status || "not measured", row.source]));
drawPlots();
drawList("Paths", ...paths);
drawMatrix();
document.addEventListener("keydown", (event) => { if (event.key === "Escape") detail.hidden = true; });
