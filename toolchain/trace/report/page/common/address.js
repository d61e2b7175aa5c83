// The address holds the selection, so that it can be sent to someone, and so that Back undoes a choice.
// It has up to three parts: `#line:net.py:12&cpp_fused_add_1:3&filter:add`.
//
// A state has a `scope` (a `kind` and a `name`), a `launch`, which is a key, and a `filter`. Each may be missing.
class Address {
  // `show` is passed each new state, and the panel in which it was chosen.
  constructor(kinds, show) {
    Object.assign(this, { kinds, show });
    addEventListener("hashchange", () => this.follow());
  }

  follow() {
    clearTimeout(this.timer);
    this.isStepping = false;
    this.state = {};
    for (const part of location.hash.slice(1).split("&").filter(Boolean).map(decoded)) {
      const [, kind, name] = part.match(/^(\w+):(.*)$/s) ?? [];
      if (this.kinds.includes(kind)) this.state.scope = { kind, name };
      else if (kind === "filter") this.state.filter = name;
      else this.state.launch = kind === "key" ? name : part;
    }
    this.show(this.state);
  }

  // A run of steps, by arrow keys or by typing, is one entry of the history. Browsers limit how often that is written.
  go(state, { origin, isStep = false } = {}) {
    const continues = isStep && this.isStepping;
    clearTimeout(this.timer);
    if (continues) this.timer = setTimeout(() => this.write("replaceState", state), 100);
    else if (this.isStepping) this.write("replaceState", this.state);
    const isWritten = continues || this.write("pushState", state);
    this.isStepping = isStep && isWritten;
    this.state = state;
    this.show(state, origin);
  }

  write(method, { scope, launch, filter }) {
    const parts = [scope && `${scope.kind}:${scope.name}`, launch, filter && `filter:${filter}`].filter(Boolean);
    const hash = parts.map((part) => encodeURIComponent(part).replaceAll("%3A", ":").replaceAll("%2F", "/")).join("&");
    const differs = hash !== location.hash.slice(1);
    if (differs) history[method](null, "", `#${hash}`);
    return differs;
  }
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}
