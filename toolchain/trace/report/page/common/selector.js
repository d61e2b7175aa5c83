// Choosing and narrowing, as both pages do it: a scope or a filter narrows the table, and one launch may be selected.
//
// The page gives:
//   table, launches   the table and all its rows, each of which has a `key`
//   first             the launch to select when the address names nothing
//   scopes            for each kind, a function from a name to a scope, which has a `title` and `launches`, or to nothing
//   matching(text)    a test of whether a launch passes that filter
//   noun              what a row is called
//   summary(rows)     a few words on those rows
//   noRows(scope)     why there is none
//   show(scope, launch, origin, isNamed)   draws the other panels; `isNamed` if the address names the launch
class Selector {
  constructor(page) {
    this.page = page;
    this.byKey = new Map(page.launches.map((launch) => [launch.key, launch]));
    this.address = new Address(Object.keys(page.scopes), (state, origin) => this.show(state, origin));
    const filter = byId("filter");
    filter.addEventListener("input", () => this.address.go({ ...this.address.state, filter: filter.value }, { isStep: true }));
    filter.addEventListener("keydown", (event) => {
      if (event.key !== "ArrowDown" && event.key !== "Enter") return;
      event.preventDefault();
      page.table.element.focus();
      page.table.moveTo(0);
    });
    byId("clear").addEventListener("click", () => {
      this.clear();
      page.table.element.focus({ preventScroll: true });
    });
    addEventListener("keydown", (event) => this.press(event));
  }

  start() {
    this.address.follow();
  }

  // A new scope drops the filter, which could hide its launches.
  chooseScope(kind, name, origin) {
    this.address.go({ scope: { kind, name: `${name}` } }, { origin });
  }

  // The scope and the filter stay if they let the launch through.
  chooseLaunch(launch, origin, isStep = false) {
    const { scope, filter } = this.address.state;
    const state = {
      scope: this.scope?.launches.includes(launch) ? scope : undefined,
      filter: filter && this.page.matching(filter)(launch) ? filter : undefined,
    };
    this.address.go({ ...state, launch: launch.key }, { origin, isStep });
  }

  clear() {
    this.address.go({ launch: this.key && this.launch?.key });
  }

  press(event) {
    const isTyping = event.target instanceof HTMLInputElement;
    const box = event.target.closest?.("section")?.querySelector("input");
    const isFind = event.key === "f" && (event.ctrlKey || event.metaKey) && box && !isTyping;
    if (isFind || (event.key === "/" && !isTyping)) {
      event.preventDefault();
      (box ?? byId("filter")).focus();
      (box ?? byId("filter")).select();
    } else if (event.key === "Escape" && !isTyping && !byId("clear").hidden) this.clear();
  }

  show(state, origin) {
    const { page } = this;
    const id = JSON.stringify(state.scope ?? null);
    const isNewScope = id !== this.scopeId;
    if (isNewScope) this.scope = state.scope && page.scopes[state.scope.kind](state.scope.name);
    const launch = state.launch || state.scope ? this.find(state.launch) : page.first;
    const filter = state.filter ?? "";
    const isNewChoice = isNewScope || launch !== this.launch || state.launch !== this.key;
    const isNewRows = isNewScope || filter !== this.filter;
    Object.assign(this, { scopeId: id, key: state.launch, launch, filter });

    if (isNewChoice) page.show(this.scope, launch, origin, Boolean(state.launch));
    if (isNewRows) {
      const rows = this.scope?.launches ?? page.launches;
      if (isNewScope) page.table.measure(rows);
      page.table.fill(filter.trim() ? rows.filter(page.matching(filter)) : rows, rows.length ? "No launch matches the filter." : page.noRows(this.scope));
    }
    page.table.mark(launch ? [launch] : []);
    if (byId("filter").value !== filter) byId("filter").value = filter;
    this.describe(state);
  }

  // A bare number is a handle.
  find(key = "") {
    return this.byKey.get(key) ?? (/^\d+$/.test(key) ? this.page.launches.find((launch) => launch.key.endsWith(`:${key}`)) : undefined);
  }

  // What a key of another build may mean: the launch with its handle, and the first of its kernel.
  near(key) {
    const [, kernel, handle] = key.match(/^(.*):(\d+)$/s) ?? [null, key];
    return unique([this.find(handle), this.page.launches.find((launch) => launch.key.startsWith(`${kernel}:`))].filter(Boolean));
  }

  describe(state) {
    const { launches, table, summary } = this.page;
    const narrowing = [this.scope?.title, this.filter.trim() && `filter “${this.filter.trim()}”`].filter(Boolean).join(", ");
    const all = counted(launches.length, this.page.noun);
    byId("scope").textContent = narrowing;
    byId("count").textContent = narrowing ? [`${table.rows.length} of ${all}`, summary(table.rows)].filter(Boolean).join(" · ") : all;
    const lost = [state.scope && !this.scope && `${state.scope.kind} “${state.scope.name}”`, state.launch && !this.launch && `launch “${state.launch}”`];
    const notice = byId("notice");
    notice.textContent = lost.some(Boolean) ? `This page has no ${lost.filter(Boolean).join(" and no ")}. The address may be of another build.` : "";
    for (const launch of lost[1] ? this.near(state.launch) : []) {
      notice.append(" ");
      addLink(notice, `Show ${launch.key}`, () => this.chooseLaunch(launch));
    }
    byId("clear").hidden = !narrowing && !notice.textContent;
    byId("bar").classList.toggle("narrowed", !byId("clear").hidden);
  }
}
