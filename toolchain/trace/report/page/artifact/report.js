// Links the panels. Whatever is chosen is followed towards the source and towards the code.
const choose = {
  scope: (kind, name, origin) => selector.chooseScope(kind, name, origin),
  launch: (launch, origin, isStep) => selector.chooseLaunch(launch, origin, isStep),
};
const stepTo = (launch, isStep) => choose.launch(launch, undefined, isStep);

function show(scope, launch, origin, isNamed) {
  const chosen = launch ? ofLaunches([launch]) : (scope ?? ofLaunches([]));
  texts.mark(chosen, origin);
  for (const plot of [roofline, memory.plot]) plot.mark(chosen.launches);
  modules.mark(unique(chosen.pres.filter((node) => node.fate !== "view" || node.charged.length).map((node) => node.module)), scope?.path);
  if (origin !== memory) memory.list((isNamed && launch) || memory.peak);
  findings.mark(scope?.position);
  showDetails(scope, launch, selector);
}

const findingNote = (finding) => ({ ...finding, cost: findingCost(finding), label: kindName(finding), text: finding.message });

fillHeader(data.about, data.figures.map(([label, text]) => [label, text.replace(/ us$/, " µs")]));
byId("roofline-title").textContent = data.timed ? "Roofline" : "Intensity";
for (const [kind, word] of KINDS) colour(add(byId("legend"), "span", word, "dot"), kind);
byId("findings-panel").hidden = !data.findings.length;
byId("findings-note").textContent = data.timed ? "costliest first" : "costliest first, by estimate";

const findings = new NoteList("findings", data.findings.map(findingNote), (position) => choose.scope("finding", position));
const texts = new TextPanes(choose);
const roofline = new LaunchPlot("roofline", drawRoofline, stepTo);
const memory = new MemoryPanel(choose);
const modules = new ModuleChart((name) => choose.scope("module", name));
const selector = new Selector({
  table: launchTable(() => selector.scope, stepTo),
  launches: data.launches,
  first: costliest(data.launches),
  scopes: SCOPES,
  matching: matchingLaunches,
  noun: "launch",
  summary: (rows) => rows.length && (noneRan(rows) ? NOT_RUN : `${costAndShare(sum(rows, (launch) => launch.cost), rows)} in whole launches`),
  noRows: (scope) => (scope ? `It has no launch: ${unique(scope.pres.map((node) => data.fates[node.fate])).join("; ")}.` : "The model has no launch."),
  show,
});
selector.start();
