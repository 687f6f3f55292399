// Draws the history with Plotly.

const LANE_PIXELS = 20;
const DENSE_LANE_PIXELS = 13;
const loaded = new Promise((resolve) =>
  window.Plotly ? resolve() : document.getElementById("plotly").addEventListener("load", resolve));

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

// Plotly reads tags and entities in its labels.
const asText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function shortened(name, length) {
  const letters = [...name];
  return letters.length > length ? letters.slice(0, length - 1).join("") + "…" : name;
}

function line(name, x, y, tone, format) {
  return {
    name, x, y,
    type: "scatter",
    mode: x.length > 40 ? "lines" : "lines+markers",
    connectgaps: true,
    line: { color: colour(tone), width: 2 },
    marker: { size: 5 },
    hovertemplate: `%{y:${format}}<extra>${name}</extra>`,
  };
}

async function draw(id, traces, layout, columns, zoom) {
  const box = document.getElementById(id);
  const axis = { gridcolor: colour("rule"), zeroline: false };
  const fresh = !box.data;
  const few = columns < 8 ? { dtick: 1 } : {};
  await Plotly.react(box, traces, {
    width: box.clientWidth,
    height: box.clientHeight,
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { color: colour("quiet"), family: "system-ui, sans-serif", size: 12 },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("rule"), font: { color: colour("text") } },
    hovermode: "x unified",
    // On a phone, a drag must scroll the page.
    dragmode: matchMedia("(pointer: fine)").matches && "zoom",
    showlegend: false,
    margin: { l: 46, r: 14, t: 10, b: 40 },
    ...layout,
    xaxis: { ...axis, ...few, title: { text: "round", standoff: 6 }, tickformat: ",d", showgrid: false },
    yaxis: { ...axis, fixedrange: true, ticklabelstandoff: 4, ...layout.yaxis },
  }, { displayModeBar: false, showTips: false, doubleClick: false, showAxisDragHandles: false });
  if (fresh) {
    box.on("plotly_relayout", ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
      if (from !== undefined) zoom(Math.max(Math.floor(from), 0), Math.ceil(to));
    });
  }
}

function lanes({ lanes, first, width }) {
  const narrow = innerWidth < 600;
  const pixels = lanes.length > 24 ? DENSE_LANE_PIXELS : LANE_PIXELS;
  document.getElementById("lanes").style.height = `${50 + pixels * Math.max(lanes.length, 1)}px`;
  const labels = lanes.map((lane) => shortened(lane.name, narrow ? 10 : 22));
  const trace = {
    type: "heatmap",
    z: lanes.map((lane) => lane.percent),
    x0: first + (width - 1) / 2,
    dx: width,
    zmin: 0,
    zmax: 100,
    // Even one round in many must show.
    colorscale: [[0, colour("page")], [0.01, colour("faint")], [1, colour("main")]],
    showscale: false,
    ygap: 2,
    xgap: lanes[0]?.percent.length <= (narrow ? 40 : 100) ? 1 : 0,
    hoverongaps: false,
    hovertemplate: `%{y}: in %{z}% of ${width > 1 ? `the ${width} rounds around` : "round"} %{x:,d}<extra></extra>`,
  };
  const longest = Math.max(...labels.map((label) => [...label].length), 4);
  const layout = {
    hovermode: "closest",
    margin: { l: 12 + 7.5 * longest, r: 14, t: 10, b: 40 },
    yaxis: {
      range: [lanes.length - 0.5, -0.5],
      tickvals: labels.map((_, at) => at),
      ticktext: labels.map(asText),
      tickfont: { size: Math.min(pixels - 2, 12) },
      ticks: "",
      showgrid: false,
    },
  };
  return [lanes.length ? [trace] : [], layout];
}

export async function drawCharts(charts, zoom) {
  await loaded;
  const { rounds } = charts;
  const losses = [
    line("in training", rounds, charts.train_loss, "main", ".3f"),
    line("on held-out text", charts.val_rounds, charts.val_loss, "second", ".3f"),
  ];
  const legend = { x: 1, xanchor: "right", y: 1, bgcolor: "transparent" };
  const all = {
    loss: [losses, { showlegend: true, legend }],
    speed: [
      [line("tokens a second", rounds, charts.tokens_per_second, "main", ",.0f")],
      { yaxis: { rangemode: "tozero", tickformat: "~s" } },
    ],
    sync: [
      [line("syncing", rounds, charts.sync_share, "main", ".1%")],
      { yaxis: { range: [0, 1.02], tickformat: ".0%" } },
    ],
    lanes: lanes(charts),
  };
  await Promise.all(Object.entries(all).map(([id, chart]) => draw(id, ...chart, rounds.length, zoom)));
}
