// A short list of things to act on, costliest first: a build's findings, or the causes of a change.
class NoteList {
  // A note has a `cost`, a `label`, a `line`, a `text`, an `advice` and `keys`. `choose` is passed its position, from 1.
  constructor(id, notes, choose) {
    this.items = notes.map((note, position) => {
      const item = link(add(add(byId(id), "li"), "button", "", "note"), () => choose(position + 1));
      if (note.cost) add(item, "strong", note.cost, "cost");
      const body = add(item, "span");
      const head = add(body, "span", "", "where");
      if (note.label) add(head, "span", note.label, "label");
      add(head, "span", place(note.line), "key");
      add(head, "code", note.line?.text ?? "");
      if (note.keys.length) add(head, "small", counted(note.keys.length, "launch"));
      addMessage(add(body, "span", "", "what"), note.text);
      if (note.advice) addMessage(add(body, "span", "", "advice"), note.advice);
      return item;
    });
  }

  mark(position) {
    this.items.forEach((item, k) => item.setAttribute("aria-pressed", k + 1 === position));
  }
}
