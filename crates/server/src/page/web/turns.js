// The turns on the screen, and what can be done with each.

import { answer } from "./answer.js";
import { Conversation, addVersion, shownOf, textOf, textPart, titleOf } from "./conversation.js";
import { $, arrange, button, copyButton, element, setText } from "./dom.js";
import { Markdown } from "./markdown.js";
import { picturesOf, showPictures } from "./pictures.js";

/** Gives a turn a version with this text and the same other parts. */
function rewrite(turn, text) {
  const old = shownOf(turn);
  const content = [...old.content.filter((part) => part.type !== "text"), textPart(text)];
  if (text !== textOf(old)) addVersion(turn, { content, reasoning: old.reasoning, note: "Edited" });
  delete turn.editing;
  delete turn.leftOut;
}

class TurnView {
  /** Another tab's change replaces the turn, so both are set anew at each update. */
  conversation;
  turn;

  constructor(role) {
    const edit = (change) => () => (change(this.turn), this.conversation.change("turns"));
    const flip = (label, ariaLabel, by) => button(label, edit((turn) => (turn.shown += by)), { ariaLabel });
    this.markdown = role === "assistant" ? new Markdown() : null;
    this.text = this.markdown?.node ?? element("div", { className: "bubble" });
    this.pictures = element("div", { className: "pictures" });
    this.thought = element("div");
    this.reasoning = element("details", {}, element("summary", {}, "Reasoning"), this.thought);
    this.field = element("textarea", { ariaLabel: "New text", oninput: edit((turn) => (turn.editing = this.field.value)) });
    const cancel = button("Cancel", edit((turn) => delete turn.editing));
    const save = button("Save", edit((turn) => rewrite(turn, turn.editing)));
    this.send = button("Send", () => this.#send(), { className: "primary", hidden: role !== "user" });
    this.editor = element("div", { className: "editor" }, this.field, element("div", {}, cancel, save, this.send));
    this.error = element("p", { className: "error", role: "alert" });
    this.note = element("span", { className: "note" });
    [this.back, this.place, this.forth] = [flip("‹", "Earlier version", -1), element("span"), flip("›", "Later version", 1)];
    this.versions = element("span", {}, this.back, this.place, this.forth);
    this.include = button("Include", edit((turn) => delete turn.leftOut));
    this.copy = copyButton(() => textOf(shownOf(this.turn)));
    this.edit = button("Edit", () => this.#edit());
    this.again = button("Regenerate", () => answer(this.conversation));
    const remove = button("Delete", () => this.#delete());
    this.actions = element("span", { className: "actions" }, this.versions, this.include, this.copy, this.edit, remove, this.again);
    const footer = element("footer", {}, this.note, this.actions);
    this.node = element("article", { className: role }, this.reasoning, this.pictures, this.text, this.editor, this.error, footer);
  }

  #edit() {
    this.turn.editing = textOf(shownOf(this.turn));
    this.conversation.change("turns");
    this.update(this.conversation, this.turn);
    this.field.focus();
  }

  #delete() {
    const { length } = this.turn.versions;
    if (length && !confirm(length > 1 ? `Delete all ${length} versions of this turn?` : "Delete this turn?")) return;
    this.conversation.turns = this.conversation.turns.filter((turn) => turn !== this.turn);
    this.conversation.change("turns");
  }

  /** Whether there is more after this turn than its answer. */
  #isEarly() {
    return this.conversation.turns.findLast(({ role }) => role === "user") !== this.turn;
  }

  /** Going on from an early turn starts a branch, so that the later ones stay. */
  #send() {
    let { conversation, turn } = this;
    const text = turn.editing;
    if (!text.trim() && !picturesOf(shownOf(turn)).length) return;
    if (this.#isEarly()) {
      delete turn.editing;
      conversation.change("turns");
      const turns = structuredClone(conversation.turns.slice(0, conversation.turns.indexOf(turn) + 1));
      conversation = Conversation.from({ name: `${titleOf(conversation.labels)} (branch)`, turns });
      turn = turns.at(-1);
      location.hash = conversation.id;
    }
    rewrite(turn, text);
    answer(conversation);
  }

  #showFooter() {
    const { conversation, turn } = this;
    const run = conversation.running?.turn === turn ? conversation.running : null;
    const stored = shownOf(turn)?.note ?? (turn.role === "assistant" && !turn.error ? "Stopped" : "");
    setText(this.note, run?.activity ?? (turn.leftOut ? "Left out: the model does not see this" : stored));
    this.node.classList.toggle("running", Boolean(run));
    this.actions.hidden = Boolean(run) || "editing" in turn;
  }

  update(conversation, turn) {
    Object.assign(this, { conversation, turn });
    const isRunning = conversation.running?.turn === turn;
    const version = shownOf(turn);
    const isEditing = "editing" in turn;
    const pictures = picturesOf(version);
    showPictures(this.pictures, pictures);
    setText(this.thought, version?.reasoning ?? "");
    setText(this.error, turn.error ?? "");
    setText(this.place, `${turn.shown + 1}/${turn.versions.length}`);
    if (isEditing) {
      if (this.field.value !== turn.editing) this.field.value = turn.editing;
      setText(this.send, this.#isEarly() ? "Send in a branch" : "Send");
      this.send.disabled = Boolean(conversation.running) && !this.#isEarly();
    }
    const shown = {
      reasoning: version?.reasoning,
      text: !isEditing && (textOf(version) || !pictures.length),
      editor: isEditing,
      error: turn.error,
      versions: turn.versions.length > 1,
      include: turn.leftOut,
      copy: version,
      edit: version,
      again: turn === conversation.turns.at(-1),
    };
    for (const [name, isShown] of Object.entries(shown)) this[name].toggleAttribute("hidden", !isShown);
    setText(this.again, turn.role === "user" ? "Answer" : "Regenerate");
    [this.back.disabled, this.forth.disabled] = [turn.shown === 0, turn.shown >= turn.versions.length - 1];
    this.node.classList.toggle("left-out", Boolean(turn.leftOut));
    this.node.classList.toggle("failed", Boolean(turn.error));
    if (!this.markdown) setText(this.text, textOf(version));
    const rendered = this.markdown?.show(textOf(version), isRunning);
    // An answer is not called finished before its end can be read.
    if (rendered && !isRunning && this.node.matches(".running")) rendered.then(() => this.#showFooter());
    else this.#showFooter();
  }
}

let views = new Map();

export function showTurns(conversation) {
  views = new Map(conversation.turns.map(({ id, role }) => [id, views.get(id) ?? new TurnView(role)]));
  for (const turn of conversation.turns) views.get(turn.id).update(conversation, turn);
  arrange($("turns"), [...views.values()].map(({ node }) => node));
  $("welcome").hidden = views.size > 0;
}
