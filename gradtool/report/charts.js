"use strict";
// What the charts of all pages share.

const INK = "#1c2430";
const GRID = "#eceff3";
const LONGEST_LABEL = 160;
const CONFIG = {
  responsive: true,
  typesetMath: false,
  displaylogo: false,
  // Named one by one, so that no release of plotly can add a button that uploads the chart.
  modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]],
};

// Plotly reads tags, links among them, in any text it draws.
const plain = (text) => text.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

// No real name comes near this length. A damaged file's must not push the chart off the page.
function clipped(text) {
  const letters = Array.from(text);
  return plain(letters.length <= LONGEST_LABEL ? text : `${letters.slice(0, LONGEST_LABEL).join("")}…`);
}

function addKey(id, color, label) {
  const entry = document.createElement("span");
  const swatch = document.createElement("i");
  swatch.style.background = color;
  entry.append(swatch, label);
  document.getElementById(id).append(entry);
}

function baseLayout(height) {
  return {
    height,
    font: { family: "system-ui, sans-serif", size: 12, color: INK },
    margin: { l: 70, r: 16, t: 30, b: 44 },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: "#fff", bordercolor: "#9aa3b0", font: { color: INK }, align: "left" },
    shapes: [],
    annotations: [],
  };
}

function spansDecades(points) {
  const known = [...(points?.y ?? [])].sort((a, b) => a - b);
  return known[0] > 0 && known[known.length - 1] > 100 * known[0];
}

function markStep(layout, x, text, isInRightHalf) {
  const line = { color: INK, width: 1, dash: "dash" };
  layout.shapes.push({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
  layout.annotations.push({
    text, x, y: 1, yref: "paper", yanchor: "bottom", xanchor: isInRightHalf ? "right" : "left", showarrow: false,
  });
}

function stepAxis(unit, first, last) {
  const padding = Math.max(1, (last - first) / 80);
  return {
    title: { text: unit }, range: [first - padding, last + padding], anchor: "free", position: 0,
    tickformat: "d", dtick: last - first < 10 ? 1 : undefined, gridcolor: GRID, zeroline: false,
  };
}

