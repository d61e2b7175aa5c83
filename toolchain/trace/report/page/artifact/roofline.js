// The roofline: each launch's rate against its arithmetic intensity, under the machine's ceilings.

// Maps values to pixels on a logarithmic scale, and has about `count` powers of ten as its ticks.
function logScale(values, from, to, count) {
  const low = Math.log10(smallest(values)) - 0.25;
  const high = Math.log10(largest(values)) + 0.3;
  const scale = (value) => from + ((to - from) * (Math.log10(value) - low)) / (high - low);
  scale.ticks = [];
  for (let power = Math.ceil(low); power <= high; power += Math.ceil((high - low) / count)) scale.ticks.push(10 ** power);
  return Object.assign(scale, { low: 10 ** low, high: 10 ** high });
}

// With no profile there are no rates, so the height is a launch's work.
function drawRoofline(plot) {
  const { left, right, top, bottom } = plot.box;
  const launches = data.launches.filter((launch) => launch.flops && launch.bytes && launch.cost);
  if (!launches.length) return plot.say(isForeign ? "This build states no FLOPs." : "No launch does arithmetic.");
  const intensity = (launch) => launch.flops / launch.bytes;
  const height = (launch) => (data.timed ? (1e6 * launch.flops * launch.calls) / launch.cost : launch.flops);
  const unit = data.timed ? "FLOP/s" : "FLOP";
  const peaks = Object.entries(data.ceilings?.compute ?? {}).map(([kind, peak]) => [kind, peak.flops_per_s]);
  const peak = largest(peaks.map(([, rate]) => rate));
  const slopes = peaks.length ? [["in cache", data.ceilings.bandwidth[0].bytes_per_s], ["weights", data.ceilings.footprint_bytes_per_s]] : [];
  const x = logScale([...launches.map(intensity), ...slopes.map(([, rate]) => peak / rate)], left, right, 4);
  const y = logScale([...launches.map(height), ...peaks.map(([, rate]) => 1.5 * rate)], bottom, top, 4);
  for (const tick of y.ticks) plot.level(y(tick), metric(tick, ""));
  for (const tick of x.ticks) {
    shape(plot.svg, "line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom });
    if (x(tick) < right - 62) plot.label(x(tick), bottom + 13, `${Number(tick.toPrecision(1))}`, "middle");
  }
  plot.label(right, bottom + 13, "FLOP/byte");
  plot.label(left + 4, top + 8, unit, "start");
  slopes.forEach(([name, rate], k) => {
    const start = Math.max(x.low, y.low / rate);
    const points = `${x(start)},${y(start * rate)} ${x(peak / rate)},${y(peak)}`;
    shape(plot.svg, "polyline", { class: k ? "ceiling dashed" : "ceiling", points });
  });
  for (const [kind, rate] of peaks) {
    const start = Math.max(x(rate / slopes[0][1]), left);
    shape(plot.svg, "line", { class: "ceiling", x1: start, x2: right, y1: y(rate), y2: y(rate) });
  }
  const legend = [
    ...peaks.map(([kind, rate]) => `${metric(rate, unit)} ${kind} —`),
    ...slopes.map(([name, rate], k) => `${metric(rate, "B/s")} ${name} ${k ? "╌" : "—"}`),
    ...(data.timed ? [] : ["tc report --run adds rates and ceilings"]),
  ];
  legend.reverse().forEach((text, k) => plot.label(right - 3, bottom - 5 - 12 * k, text));
  const costliest = largest(launches.map((launch) => launch.cost));
  const spot = (launch) => `${launch.kind} ${Math.round(x(intensity(launch)))} ${Math.round(y(height(launch)))}`;
  for (const group of groupBy(launches.sort((a, b) => b.cost - a.cost), spot)) {
    const [launch] = group;
    const at = { cx: x(intensity(launch)), cy: y(height(launch)), r: 2.5 + 3 * Math.sqrt(launch.cost / costliest) };
    plot.plot(group, "circle", at, `${metric(height(launch), unit)} ${ofCeiling(launch)}`);
  }
}
