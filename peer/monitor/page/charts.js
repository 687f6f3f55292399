// Draws the history with Bokeh. Peers' names reach it only as data, which its tooltips show as text.

const LANE_PIXELS = 20;
const DENSE_LANE_PIXELS = 14;
const AXIS_PIXELS = 44;
const CLICK_PIXELS = 5; // A drag must be longer.
const loaded = new Promise((resolve) =>
  window.Bokeh?.Plotting ? resolve() : document.getElementById("bokeh").addEventListener("load", resolve));

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

let made = null; // the plots and their sources, in the colours of one theme

function figure(zoom, format, options) {
  // A selection of nothing. Bokeh's zoom would fix the vertical range too, and stop fitting it to the data.
  const drag = new Bokeh.BoxSelectTool({ dimensions: "width", renderers: [] });
  const plot = Bokeh.Plotting.figure({
    sizing_mode: "stretch_both",
    x_range: new Bokeh.Range1d({ start: 0, end: 1 }),
    x_axis_label: "round",
    tools: [drag],
    toolbar_location: null,
    context_menu: null,
    background_fill_color: null,
    border_fill_color: null,
    outline_line_color: null,
    min_border_right: 20,
    ...options,
  });
  plot.on_event("selectiongeometry", ({ geometry: { x0, x1, sx0, sx1 }, final }) => {
    if (final && sx1 - sx0 > CLICK_PIXELS) zoom(Math.max(Math.floor(x0), 0), Math.ceil(x1));
  });
  const style = {
    axis_line_color: null,
    major_tick_line_color: null,
    minor_tick_line_color: null,
    major_label_text_color: colour("quiet"),
    major_label_text_font_size: "12px",
    axis_label_text_color: colour("quiet"),
    axis_label_text_font_style: "normal",
  };
  for (const axis of plot.xaxes) {
    axis.setv({ ...style, formatter: new Bokeh.NumeralTickFormatter({ format: "0,0" }) });
    axis.ticker.setv({ min_interval: 1, desired_num_ticks: innerWidth < 600 ? 3 : 4 });
  }
  for (const axis of plot.yaxes) axis.setv({ ...style, formatter: new Bokeh.NumeralTickFormatter({ format }) });
  for (const grid of plot.xgrids) grid.visible = false;
  for (const grid of plot.ygrids) grid.grid_line_color = colour("rule");
  return plot;
}

function line(plot, name, label, tone, format) {
  const source = new Bokeh.ColumnDataSource({ name, data: { x: [], y: [] } });
  const xy = { x: { field: "x" }, y: { field: "y" }, source };
  const drawn = plot.line({ ...xy, line_color: colour(tone), line_width: 2 });
  const dots = plot.scatter({ ...xy, color: colour(tone), size: 5 });
  const tooltips = [["round", "@x{0,0}"], [label, `@y{${format}}`]];
  plot.add_tools(new Bokeh.HoverTool({ renderers: [drawn], mode: "vline", line_policy: "nearest", tooltips }));
  return (x, y) => {
    const known = y.flatMap((value, at) => (value === null ? [] : [at]));
    source.data = { x: known.map((at) => x[at]), y: known.map((at) => y[at]) };
    dots.visible = known.length <= 40;
  };
}

function laneData({ lanes, first, width }) {
  const data = { left: [], right: [], top: [], bottom: [], alpha: [], name: [], rounds: [], percent: [] };
  lanes.forEach(({ name, percent }, lane) => {
    // One bar for each stretch of equal columns.
    for (let start = 0, stop = 1; start < percent.length; start = stop++) {
      while (percent[stop] === percent[start]) stop++;
      if (!percent[start]) continue;
      const from = first + start * width, to = first + stop * width - 1;
      data.left.push(from - 0.5);
      data.right.push(to + 0.5);
      data.top.push(lane + 0.1);
      data.bottom.push(lane + 0.9);
      data.alpha.push(0.25 + 0.0075 * percent[start]); // Even one round in many must show.
      data.name.push(name);
      data.rounds.push(from === to ? `${from}` : `${from} to ${to}`);
      data.percent.push(percent[start]);
    }
  });
  return data;
}

function lanes(plot) {
  const source = new Bokeh.ColumnDataSource({ name: "lanes", data: laneData({ lanes: [] }) });
  const sides = Object.fromEntries(["left", "right", "top", "bottom"].map((field) => [field, { field }]));
  plot.quad({ ...sides, source, fill_color: colour("main"), fill_alpha: { field: "alpha" }, line_color: null });
  const tooltips = [["peer", "@name"], ["rounds", "@rounds"], ["took part in", "@percent% of them"]];
  plot.add_tools(new Bokeh.HoverTool({ tooltips, point_policy: "follow_mouse" }));
  return (charts) => {
    const count = Math.max(charts.lanes.length, 1), pixels = count > 24 ? DENSE_LANE_PIXELS : LANE_PIXELS;
    const box = document.getElementById("lane-box");
    box.style.setProperty("--lane", `${pixels}px`);
    box.style.height = `${count * pixels + AXIS_PIXELS}px`;
    plot.y_range.start = count;
    source.data = laneData(charts);
  };
}

function make(zoom) {
  // The box of the last drag is only hidden, and would otherwise count as data.
  const fitted = (limits) => new Bokeh.DataRange1d({ only_visible: true, ...limits });
  const plots = {
    loss: figure(zoom, "0.0[00]", { y_range: fitted() }),
    speed: figure(zoom, "0.[00]a", { y_range: fitted({ start: 0 }) }),
    sync: figure(zoom, "0%", { y_range: [0, 1.02] }),
    lanes: figure(zoom, "", {
      y_range: [1, 0], y_axis_type: null, min_border_top: 0, min_border_left: 8, min_border_bottom: AXIS_PIXELS,
    }),
  };
  return {
    plots,
    theme: colour("main"),
    training: line(plots.loss, "loss", "in training", "main", "0.000"),
    heldOut: line(plots.loss, "held-out", "on validation text", "second", "0.000"),
    speed: line(plots.speed, "speed", "tokens a second", "main", "0,0"),
    sync: line(plots.sync, "sync", "syncing", "main", "0.0%"),
    lanes: lanes(plots.lanes),
  };
}

export async function drawCharts(charts, zoom) {
  await loaded;
  if (made?.theme !== colour("main")) {
    made?.views.then((views) => views.forEach((view) => view.remove()));
    made = make(zoom);
  }
  const { rounds, first, width } = charts;
  made.training(rounds, charts.train_loss);
  made.heldOut(charts.val_rounds, charts.val_loss);
  made.speed(rounds, charts.tokens_per_second);
  made.sync(rounds, charts.sync_share);
  made.lanes(charts);
  const start = Math.max(first - 1, 0), end = first + Math.max(rounds.length * width, 1) - 1;
  for (const plot of Object.values(made.plots)) plot.x_range.setv({ start: start - (end - start) / 50, end: end + 0.5 });
  made.views ??= Promise.all(Object.entries(made.plots).map(([id, plot]) => Bokeh.Plotting.show(plot, `#${id}`)));
  await made.views;
  // Not the views' `ready`: once a repaint has come late, as on a busy machine, that never resolves.
  await new Promise(requestAnimationFrame);
}
