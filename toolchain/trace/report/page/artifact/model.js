// The page's data, with its positions turned into references in both directions, and its costs in words.
const stacks = data.stacks.map((stack) => stack.map((k) => data.frames[k]));
for (const node of data.pre) Object.assign(node, { posts: [], charged: [], stack: stacks[node.stack], line: data.frames[node.line] });
for (const node of data.post) {
  Object.assign(node, { launches: [], origins: node.origins.map((k) => data.pre[k]) });
  for (const origin of node.origins) origin.posts.push(node);
}
for (const launch of data.launches) {
  launch.nodes = launch.nodes.map((k) => data.post[k]);
  launch.shares = new Map(launch.shares.map(([k, part]) => [data.pre[k], part]));
  // A launch may be charged to a node that it does not compute, as a product's strided store is to a transpose.
  launch.pres = unique([...launch.shares.keys(), ...launch.nodes.flatMap((node) => node.origins)]);
  for (const node of launch.nodes) node.launches.push(launch);
  for (const node of launch.shares.keys()) node.charged.push(launch);
}

const launchByKey = new Map(data.launches.map((launch) => [launch.key, launch]));
const inRunOrder = (launches) => unique(launches).sort((a, b) => a.handle - b.handle);
const postsOf = (pres) => unique(pres.flatMap((node) => node.posts));
const launchesOf = (pres) => inRunOrder(pres.flatMap((node) => [...node.charged, ...node.posts.flatMap((post) => post.launches)]));
const costliest = (launches) => launches.reduce((a, b) => (b.cost > a.cost ? b : a), launches[0]);

// The part of a launch's cost that falls to a set of nodes.
const partOf = (launch, nodes) => launch.cost * sum([...launch.shares], ([node, part]) => (nodes.has(node) ? part : 0));

// Every line of every stack, by `lineId`, with the nodes that it leads to through any depth of calls.
const lines = new Map(data.frames.map((frame) => [lineId(frame), { frame, pres: [], own: 0 }]));
const linesOfStack = new Map(stacks.map((stack) => [stack, unique(stack.map((frame) => lines.get(lineId(frame))))]));
for (const node of data.pre) for (const line of linesOfStack.get(node.stack)) line.pres.push(node);
for (const [k, cost] of data.lineCosts) lines.get(lineId(data.frames[k])).own = cost;
for (const line of lines.values()) {
  const isOwn = (node) => node.line.line === line.frame.line && node.line.file === line.frame.file;
  const called = line.pres.filter((node) => !isOwn(node));
  line.launches = launchesOf(line.pres);
  line.isOwn = called.length < line.pres.length;
  line.calls = called.length > 0;
  line.total = line.own + sum(called, (node) => sum(node.charged, (launch) => launch.cost * launch.shares.get(node)));
}

// Another compiler gives stacks to whole launches, and its nodes may have none.
if (data.launches.some((launch) => launch.stacks.length)) {
  for (const line of lines.values()) Object.assign(line, { launches: [], total: 0 });
  for (const launch of data.launches) {
    for (const [stack, part] of launch.stacks) {
      for (const line of unique(stack.map((k) => lines.get(lineId(data.frames[k]))))) {
        if (line.launches.at(-1) !== launch) line.launches.push(launch);
        line.total += launch.cost * part;
      }
    }
  }
  for (const line of lines.values()) Object.assign(line, { isOwn: line.own > 0, calls: line.total > line.own * 1.000001 });
}

const KINDS = new Map([["contraction", "matrix"], ["attention", "attention"], ["reduction", "reduce"], ["other", "other"]]);
const isForeign = data.launches.some((launch) => launch.flops === null); // the build is another compiler's
const NOT_RUN = "not run";
const COST = { time: "time", estimate: "estimated time", work: "work" }[data.cost];
const totalCost = sum(data.launches, (launch) => launch.cost) || 1;
const noneRan = (launches) => launches.length > 0 && launches.every((launch) => !launch.calls);
const percent = (cost) => share(cost / totalCost);
// An estimate is for a nominal device, so only its share means anything.
const costText = { time: duration, estimate: percent, work: flops }[data.cost];
const costAndShare = (cost, launches) => (noneRan(launches) ? NOT_RUN : unique([costText(cost), percent(cost)]).join(", "));
const ofCeiling = (launch) => (launch.bound ? `${Math.round(100 * launch.ceiling_share)}% ${launch.bound}` : "");

// How these launches are split among their nodes. One that is too short to sample is estimated, whatever the others are.
function splitOf(launches) {
  const kinds = unique(launches.filter((launch) => launch.calls && launch.shares.size > 1).map((launch) => launch.is_measured));
  if (kinds.length === 1) return kinds[0] ? "measured" : "estimated";
  return kinds.length ? "partly measured and partly estimated" : data.attribution;
}

function colour(element, kind) {
  element.style.setProperty("--kind", `var(--${KINDS.has(kind) ? kind : "other"})`);
  return element;
}
