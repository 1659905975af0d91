const { unit, parting, runs } = JSON.parse(document.getElementById("charts").textContent);

const COLORS = ["#1f5fae", "#d9730d", "#1a7444", "#7b3fb5", "#c2357f", "#1fa898", "#8a5a00", "#5d6878"];
const GROUPS = { best: "#1a7444", other: "#8fb3dd", dead: "#e58a91" };
const PANELS = [
  { id: "loss", title: "loss", height: 260 },
  { id: "reward", title: "reward", height: 260 },
  { id: "grad_norm", title: "gradient norm", height: 200, isLog: true },
  { id: "lr", title: "learning rate", height: 100 },
];

// Many runs are coloured by how they ended, since nobody can tell so many colours apart.
const isCrowded = runs.length > COLORS.length;
const colorOf = (run, at) => (isCrowded ? GROUPS[run.isBest ? "best" : run.isDead ? "dead" : "other"] : COLORS[at]);

function runTrace(run, at, panel, yaxis) {
  // The second of two runs is dashed, so that the first shows where they agree.
  const line = { color: colorOf(run, at), width: isCrowded && !run.isBest ? 1 : 1.8, dash: runs.length === 2 && at ? "dot" : "solid" };
  const points = run.lines[panel.id];
  return {
    ...points, yaxis, line, name: clipped(run.name), mode: points.x.length > 1 ? "lines" : "markers",
    zorder: Number(run.isBest && isCrowded),
    hovertemplate: `%{fullData.name}<br>${unit} %{x:d}<br>${panel.title} %{y:.4~g}<extra></extra>`,
  };
}

function drawCurves() {
  const panels = PANELS.filter((panel) => runs.some((run) => run.lines[panel.id]));
  if (!panels.length) return document.getElementById("over-time").remove();
  const gap = 26;
  const height = panels.reduce((sum, panel) => sum + panel.height + gap, -gap);
  const [layout, traces] = [baseLayout(height + 74), []];
  let top = height;
  panels.forEach((panel, place) => {
    const axis = place ? String(place + 1) : "";
    const own = runs.flatMap((run, at) => (run.lines[panel.id] ? [runTrace(run, at, panel, `y${axis}`)] : []));
    const isLog = panel.isLog || (panel.id === "loss" && spansDecades({ y: own.flatMap((trace) => trace.y) }));
    layout[`yaxis${axis}`] = {
      title: { text: panel.title, standoff: 10 }, type: isLog ? "log" : "linear", nticks: 5,
      domain: [(top - panel.height) / height, top / height],
      gridcolor: GRID, zeroline: false, exponentformat: "e", minorloglabels: "complete", automargin: true,
    };
    top -= panel.height + gap;
    traces.push(...own);
  });
  const first = Math.min(...traces.map((trace) => trace.x[0]));
  const last = Math.max(...traces.map((trace) => trace.x.at(-1)));
  layout.xaxis = stepAxis(unit, first, last);
  if (parting) {
    markStep(layout, parting.step, `<b>they part</b> at ${unit} ${parting.step}`, parting.step > (first + last) / 2);
  }
  if (isCrowded) {
    const best = runs.find((run) => run.isBest);
    if (best) addKey("curves-key", GROUPS.best, `${best.name}, the best`);
    addKey("curves-key", GROUPS.other, "the others");
    if (runs.some((run) => run.isDead)) addKey("curves-key", GROUPS.dead, "dead");
  } else {
    runs.forEach((run, at) => addKey("curves-key", COLORS[at], run.name));
  }
  return Plotly.newPlot("curves", traces, layout, CONFIG);
}

setTimeout(async () => {
  await drawCurves();
  document.body.dataset.drawn = "";
});
