// Draws the charts that reports/html/charts.py describes, with Chart.js.
"use strict";

const SHAPES = ["circle", "rect", "triangle", "rectRot", "star"];
const DASHES = [[], [7, 3], [2, 3], [9, 3, 2, 3]];
const DAY_MS = 86_400_000;

const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: value < 1000 ? 3 : 6 });
const moment = (ms, withTime) => new Date(ms).toISOString().slice(0, withTime ? 16 : 10).replace("T", " ");

// Each point's interval is a band beside a curve, or else a whisker along either axis.
const intervals = {
  id: "intervals",
  beforeDatasetDraw({ ctx, scales: { x, y }, chartArea: area, data }, { index }) {
    const { data: points, borderColor, curve } = data.datasets[index];
    const bounded = points.filter((point) => point.low != null && point.high != null);
    const at = (point, end) => [x.getPixelForValue(point[end]), y.getPixelForValue(point.y)];
    ctx.save();
    ctx.beginPath();
    ctx.rect(area.left, area.top - 5, area.width, area.height + 5);
    ctx.clip();
    ctx.beginPath();
    ctx.fillStyle = `${borderColor}2b`;
    ctx.strokeStyle = borderColor;
    if (curve) {
      for (const point of bounded) ctx.lineTo(...at(point, "low"));
      for (const point of bounded.reverse()) ctx.lineTo(...at(point, "high"));
      ctx.fill();
    } else {
      for (const point of bounded) {
        const [[left, level], [right]] = [at(point, "low"), at(point, "high")];
        ctx.rect(left, level, right - left, 0);
        for (const end of [left, right]) ctx.rect(end, level - 4, 0, 8);
      }
      for (const point of points.filter(({ top }) => top != null)) {
        const [place, ends] = [x.getPixelForValue(point.x), [point.bottom, point.top].map((end) => y.getPixelForValue(end))];
        ctx.rect(place, ends[0], 0, ends[1] - ends[0]);
        for (const end of ends) ctx.rect(place - 4, end, 8, 0);
      }
      ctx.stroke();
    }
    ctx.restore();
  },
};

// Names each stage at the first corner of its point where that covers no point or other name.
const tags = {
  id: "tags",
  afterDatasetsDraw(chart) {
    const { ctx, chartArea: area } = chart;
    const metas = chart.getSortedVisibleDatasetMetas();
    const taken = metas.flatMap((meta) => meta.data.map(({ x, y }) => ({ x: x - 4, y: y - 4, width: 8, height: 8 })));
    const overlap = (a, b) => a.x < b.x + b.width && b.x < a.x + a.width && a.y < b.y + b.height && b.y < a.y + a.height;
    const isFree = (box) => box.x >= area.left && box.x + box.width <= chart.width && !taken.some((other) => overlap(box, other));
    ctx.save();
    ctx.font = `10px ${theme("--sans")}`;
    ctx.textBaseline = "top";
    ctx.strokeStyle = theme("--card");
    ctx.lineWidth = 3;
    for (const meta of metas) {
      const { data, borderColor } = chart.data.datasets[meta.index];
      ctx.fillStyle = borderColor;
      meta.data.forEach(({ x, y }, n) => {
        const { tag } = data[n];
        if (!tag) return;
        const { width } = ctx.measureText(tag);
        const corners = [x + 5, x - 5 - width].flatMap((left) => [y - 16, y + 6].map((top) => ({ x: left, y: top, width, height: 11 })));
        const box = corners.find(isFree);
        if (!box) return;
        taken.push(box);
        ctx.strokeText(tag, box.x, box.y);
        ctx.fillText(tag, box.x, box.y);
      });
    }
    ctx.restore();
  },
};

// Draws each latency target as a dashed line across the plot.
const targets = {
  id: "targets",
  beforeDatasetsDraw({ ctx, scales: { x }, chartArea: area }, _, { values }) {
    ctx.save();
    ctx.font = `10px ${theme("--sans")}`;
    ctx.strokeStyle = ctx.fillStyle = theme("--bad");
    ctx.setLineDash([4, 4]);
    ctx.textAlign = "right";
    for (const value of values) {
      const place = x.getPixelForValue(value);
      ctx.stroke(new Path2D(`M${place} ${area.top}V${area.bottom}`));
      ctx.fillText("target", place - 4, area.bottom - 6);
    }
    ctx.restore();
  },
};

// A provider keeps its colour, shape and dashes in every chart. A point with a flaw is a cross.
function dataset({ label, style, variant, points, curve }) {
  const colours = theme("--series").split(/,\s*/);
  const colour = colours[style % colours.length];
  const shape = SHAPES[(style + variant) % SHAPES.length];
  const isMarked = (point) => !curve || point.y === 50 || point.y === 90;
  return {
    label,
    curve,
    shape,
    data: points,
    showLine: true,
    clip: 8,
    borderColor: colour,
    backgroundColor: colour,
    borderWidth: 1.75,
    borderDash: DASHES[(style + variant) % DASHES.length],
    pointStyle: points.map((point) => (point.invalid ? "crossRot" : shape)),
    pointRadius: points.map((point) => (point.invalid ? 7 : isMarked(point) ? 3.5 : 0)),
    pointHoverRadius: 6,
    segment: { borderColor: ({ p0, p1 }) => (p0.raw.invalid || p1.raw.invalid ? `${colour}40` : colour) },
  };
}

function scale({ label, kind }, points, direction) {
  const values = points.flatMap((p) => (direction === "x" ? [p.x, p.low ?? p.x, p.high ?? p.x] : [p.bottom ?? p.y]));
  const [least, most] = [Math.min(...values), Math.max(...values)];
  const base = {
    title: { display: kind !== "date", text: label },
    grid: { color: theme("--line") },
    border: { display: false },
    ticks: { maxRotation: 0, maxTicksLimit: 6, callback: figure },
  };
  if (kind === "percent") return { ...base, min: 0, max: 100 };
  if (kind === "share") return { ...base, min: Math.max(0, 10 * Math.ceil(least / 10) - 10), max: 100 };
  if (kind === "date") {
    const margin = Math.max((most - least) / 20, 60_000);
    const callback = (ms) => (most - least < 3 * DAY_MS ? moment(ms, true).slice(5) : moment(ms));
    const ticks = { ...base.ticks, count: 3, align: "inner", callback };
    return { ...base, min: least - margin, max: most + margin, ticks };
  }
  if (kind === "duration" && least > 0 && most > 30 * least) {
    const isRound = ({ value }) => (most > 300 * least ? /^1e/ : /^[13]e/).test(value.toExponential(6).replace(/\.0+e/, "e"));
    const afterBuildTicks = (axis) => (axis.ticks = axis.ticks.filter(isRound));
    const title = { display: true, text: `${label}, log scale` };
    const ticks = { maxRotation: 0, callback: figure };
    return { ...base, type: "logarithmic", min: least / 1.2, max: most * 1.2, title, afterBuildTicks, ticks };
  }
  const precision = values.every(Number.isInteger) ? 0 : undefined;
  return { ...base, min: 0, suggestedMax: most * 1.05, ticks: { ...base.ticks, precision } };
}

function describe({ x, y }, point) {
  const interval = point.low != null && point.high != null ? ` (${figure(point.low)} to ${figure(point.high)})` : "";
  const where = x.kind === "date" ? `${moment(point.x, true)} UTC` : `${x.label}: ${figure(point.x)}${interval}`;
  return [where, `${y.label}: ${figure(point.y)}`, point.note].filter(Boolean);
}

// The axes fit the targets, and the lines that are shown.
function scalesOf(spec, isShown = () => true) {
  const shown = spec.series.filter((_, index) => isShown(index));
  const points = (shown.length ? shown : spec.series).flatMap((series) => series.points);
  return { x: scale(spec.x, [...points, ...spec.targets.map((x) => ({ x }))], "x"), y: scale(spec.y, points, "y") };
}

// Chart.js's own legend cuts long names short, and takes its room from the plot.
function drawLegend(chart, spec) {
  const entries = chart.data.datasets.map(({ label, shape, borderColor, borderDash }, index) => {
    const [entry, key] = ["li", "canvas"].map((tag) => document.createElement(tag));
    [key.width, key.height] = [64, 24];
    const ctx = key.getContext("2d");
    ctx.scale(2, 2);
    ctx.strokeStyle = ctx.fillStyle = borderColor;
    Chart.helpers.drawPoint(ctx, { pointStyle: shape, radius: 4, borderWidth: 1 }, 16, 6);
    ctx.setLineDash(borderDash);
    ctx.stroke(new Path2D("M0 6h32"));
    entry.append(key, label);
    entry.addEventListener("click", () => {
      chart.setDatasetVisibility(index, !entry.classList.toggle("off"));
      chart.options.scales = scalesOf(spec, (n) => chart.isDatasetVisible(n));
      chart.update();
    });
    return entry;
  });
  chart.canvas.closest("figure").querySelector(".legend").replaceChildren(...entries);
}

function draw(canvas) {
  Chart.getChart(canvas)?.destroy();
  if (canvas.closest("details:not([open])")) return;
  const spec = JSON.parse(canvas.dataset.chart);
  const chart = new Chart(canvas, {
    type: "scatter",
    data: { datasets: spec.series.map(dataset) },
    plugins: [targets, intervals, tags],
    options: {
      animation: false,
      maintainAspectRatio: false,
      devicePixelRatio: Math.max(2, devicePixelRatio), // sharp on paper too
      interaction: { mode: "nearest", intersect: false },
      scales: scalesOf(spec),
      plugins: {
        targets: { values: spec.targets },
        legend: { display: false },
        tooltip: {
          displayColors: false,
          callbacks: { title: ([item]) => item.dataset.label, label: (item) => describe(spec, item.raw) },
        },
      },
    },
  });
  drawLegend(chart, spec);
}

function drawAll() {
  Chart.defaults.color = theme("--muted");
  Chart.defaults.font.family = theme("--sans");
  document.querySelectorAll("canvas[data-chart]").forEach(draw);
}

for (const group of document.querySelectorAll(".group")) {
  group.addEventListener("toggle", () => group.querySelectorAll("canvas[data-chart]").forEach(draw));
}
for (const query of ["(prefers-color-scheme: dark)", "print"]) matchMedia(query).addEventListener("change", drawAll);
drawAll();
