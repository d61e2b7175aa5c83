// What can narrow the table. Each function takes a name from the address, and returns nothing if there is no such thing.
// A scope with a `noun` has a part of its launches' cost: that of its pre-grad nodes.
const SCOPES = {
  line(name) {
    const endings = lines.has(name) ? [name] : [...lines.keys()].filter((id) => id.endsWith(`/${name}`));
    if (endings.length !== 1) return;
    const line = lines.get(endings[0]);
    return { ...ofNodes("line", place(line.frame), line.pres), launches: line.launches, line, frame: line.frame };
  },

  module(name) {
    const path = name === moduleName("") ? "" : name;
    const module = modulePath(path)?.at(-1);
    const pres = data.pre.filter((node) => isWithin(node.module, path));
    if (!module && !pres.length) return;
    // The chart has one block more, for the launches that only copy.
    const isOwn = (launch) => [...launch.modules, ...[...launch.shares.keys()].map((node) => node.module)].some((one) => isWithin(one, path));
    const launches = data.launches.filter((launch) => path === "" || (pres.length ? isOwn(launch) : !launch.shares.size));
    return { ...ofNodes("module", moduleName(path), pres), noun: pres.length && path ? "module" : undefined, launches, path, module };
  },

  pre(name) {
    const node = data.pre.find((one) => one.name === name);
    return node && ofNodes("node", name, [node]);
  },

  post(name) {
    const node = data.post.find((one) => one.name === name);
    return node && { title: `node ${name}`, name, pres: node.origins, posts: [node], launches: node.launches };
  },

  kernel(name) {
    const launches = data.launches.filter((launch) => launch.name === name);
    return launches.length ? { ...ofLaunches(launches), title: `kernel ${name}`, name } : undefined;
  },

  finding(name) {
    const finding = /^\d+$/.test(name) && data.findings[name - 1];
    if (!finding) return;
    const launches = finding.keys.map((key) => launchByKey.get(key));
    const title = `finding ${name}, ${kindName(finding)}`;
    return { ...ofLaunches(launches), title, name: title, finding, position: Number(name), frame: finding.line };
  },
};

const kindName = (finding) => finding.kind.replaceAll("_", " ");

function ofNodes(noun, name, pres) {
  return { title: `${noun} ${name}`, noun, name, pres, nodes: new Set(pres), posts: postsOf(pres), launches: launchesOf(pres) };
}

function ofLaunches(launches) {
  const [pres, posts] = ["pres", "nodes"].map((field) => unique(launches.flatMap((launch) => launch[field])));
  return { pres, posts, launches, lead: costliest(launches)?.pres[0] };
}

// The modules of the chart from the root down to a path. The chart has a module's only child in the module's place.
function modulePath(path, from = data.modules) {
  if (from === data.modules ? path === "" : isWithin(from.name, path)) return [from];
  const child = from.children.find((one) => isWithin(one.name, path) || isWithin(path, one.name));
  const rest = child && modulePath(path, child);
  return rest && [from, ...rest];
}
