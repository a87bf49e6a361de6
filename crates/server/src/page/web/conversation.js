// Conversations, and how they last through reloads, other tabs and a store that refuses them.
//
// A turn is `{ id, role, versions, shown }`, and may have `leftOut`, an `error`, and the text that it is `editing`.
// Editing or regenerating adds a version: `{ content }`, and for an answer its `reasoning`, `model`, `note` and the
// `tokens` in the context at its end. `content` is a list of parts as Chat Completions has them.

import { notify } from "./dom.js";
import * as store from "./store.js";

/** What a closing tab had not stored yet goes under this prefix in `localStorage`, which needs no waiting. */
const UNSAVED = `redlite.${store.FORMAT}.unsaved.`;
/** Milliseconds from a change to its saving, at least; and as a multiple of what the last one took. */
const [DELAY, PATIENCE] = [300, 20];
const LABEL_LENGTH = 80;

/** Fires `change` when any conversation has changed, and `list` when the stored ones have. */
export const conversations = new EventTarget();
const announce = (name) => conversations.dispatchEvent(new Event(name));
const tabs = new BroadcastChannel("redlite");
/** Those that this tab has opened. */
const opened = new Set();
const find = (id) => [...opened].find((conversation) => conversation.id === id);

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
export const textPart = (text) => ({ type: "text", text });
export const textOf = (version) => version?.content.map((part) => part.text ?? "").join("") ?? "";
export const shownOf = (turn) => turn.versions[turn.shown];
export const newTurn = (role, ...versions) => ({ id: newId(), role, versions, shown: 0 });
export const addVersion = (turn, version) => void (turn.shown = turn.versions.push(version) - 1);
export const titleOf = ({ name, turns, draft, attached }) => name || turns || ((draft || attached) && `Draft: ${draft || attached}`);

const label = (text) => text.trimStart().slice(0, LABEL_LENGTH).replace(/\s+/g, " ").trim();

function complain(error) {
  const full = "The browser's storage is full. Export or delete some conversations: until then, new text is not safe.";
  const other = `The browser does not let this page store conversations (${error?.message}). Export what you want to keep.`;
  notify("store", error?.name === "QuotaExceededError" ? full : other);
}

export class Conversation {
  name = "";
  draft = "";
  /** The pictures that go with the draft, if there are any. */
  attached;
  turns = [];
  updated = 0;
  /** The answer in progress, if any. */
  running = null;
  isDeleted = false;
  #writer = newId();
  #revision = 0;
  #unsavedKey = UNSAVED + this.#writer;
  /** For each field, its stamp when this tab last read or wrote it; and the revision of a change not yet stored. */
  #seen = {};
  #changed = new Map();
  #hasFailed = false;
  #timer = 0;
  #delay = DELAY;
  #queue = Promise.resolve();

  constructor(id = newId()) {
    this.id = id;
    opened.add(this);
  }

  /** An id that is not stored gives an empty conversation. */
  static async open(id) {
    const conversation = find(id) ?? new Conversation(id);
    await conversation.refresh();
    return conversation;
  }

  static from({ name = "", draft = "", turns, attached }, id) {
    const conversation = Object.assign(new Conversation(id), { name, draft, turns, attached });
    conversation.change(...store.FIELDS);
    return conversation;
  }

  /** Stores what tabs left behind when they closed. */
  static async recover() {
    for (const key of Object.keys(localStorage).filter((key) => key.startsWith(UNSAVED))) {
      const left = JSON.parse(localStorage.getItem(key));
      if (!left) continue;
      const twin = find(left.id);
      const it = Object.assign(new Conversation(left.id), left.values, { updated: left.updated });
      [it.#writer, it.#revision, it.#seen, it.#unsavedKey] = [left.writer, left.revision, left.seen, key];
      for (const name of left.changed) it.#changed.set(name, left.revision);
      await it.save();
      if (!it.isUnsaved) {
        opened.delete(it);
        continue;
      }
      // The store still refuses it, so it is this tab's from now on.
      localStorage.removeItem(key);
      it.#unsavedKey = UNSAVED + (it.#writer = newId());
      if (twin) it.#branchOff();
      it.rescue();
    }
  }

  get isUnsaved() {
    return this.#changed.size > 0;
  }

  get values() {
    return { name: this.name, draft: this.draft, turns: this.turns, attached: this.attached };
  }

  get labels() {
    const turns = this.turns.length ? label(textOf(shownOf(this.turns[0]))) || "Untitled" : "";
    return { name: label(this.name), draft: label(this.draft), turns, attached: this.attached ? "a picture" : "" };
  }

  /** Takes note that these fields have changed. */
  change(...names) {
    this.#revision++;
    this.updated = Date.now();
    for (const name of names) this.#changed.set(name, this.#revision);
    this.#timer ||= setTimeout(() => this.save(), this.#delay);
    announce("change");
  }

  #inTurn(work) {
    return (this.#queue = this.#queue.then(work).catch(complain));
  }

  #record() {
    const { id, values, labels, updated } = this;
    const changed = [...this.#changed.keys()];
    return { id, values, labels, updated, changed, writer: this.#writer, revision: this.#revision, seen: this.#seen };
  }

  /** Leaves the stored conversation to the tab that changed it first. */
  #branchOff() {
    [this.id, this.name, this.#seen] = [newId(), `${titleOf(this.labels)} (copy)`, {}];
    notify("copy", `Another tab changed this conversation at the same time. Both are kept: this one as “${this.name}”.`);
    this.change(...store.FIELDS);
  }

  async #write() {
    const record = this.#record();
    const names = await store.write(record);
    if (!names) {
      this.#branchOff();
      return this.#write();
    }
    for (const name of names) {
      this.#seen[name] = store.stamp(record);
      if (this.#changed.get(name) <= record.revision) this.#changed.delete(name);
    }
  }

  save() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    return this.#inTurn(async () => {
      if (!this.isUnsaved || this.isDeleted) return;
      const start = performance.now();
      this.#hasFailed = true;
      await this.#write().finally(() => announce("list"));
      [this.#hasFailed, this.#delay] = [false, Math.max(DELAY, PATIENCE * Math.min(performance.now() - start, 250))];
      if (![...opened].some((other) => other.#hasFailed)) notify("store");
      tabs.postMessage(this.id);
      localStorage.removeItem(this.#unsavedKey);
    });
  }

  /** Takes over what other tabs have stored, but for fields that are being changed here. */
  refresh() {
    return this.#inTurn(async () => {
      const fields = await store.read(this.id);
      if (!fields[0] && this.#seen.turns && !this.isUnsaved && !this.running) this.#forget();
      store.FIELDS.forEach((name, at) => {
        const isBusy = this.#changed.has(name) || (name === "turns" && this.running);
        if (!fields[at] || isBusy || store.stamp(fields[at]) === this.#seen[name]) return;
        [this[name], this.#seen[name]] = [fields[at].value, store.stamp(fields[at])];
      });
      announce("change");
    });
  }

  /** For a tab that is closing. False if something would be lost. */
  rescue() {
    try {
      if (this.isUnsaved) localStorage.setItem(this.#unsavedKey, JSON.stringify(this.#record()));
      return true;
    } catch {
      this.save();
      return false;
    }
  }

  #forget() {
    this.isDeleted = true;
    opened.delete(this);
    announce("change");
    announce("list");
  }

  async delete() {
    this.running?.stop();
    await this.#inTurn(async () => {
      await store.remove(this.id);
      this.#forget();
      notify("store");
      tabs.postMessage(this.id);
      localStorage.removeItem(this.#unsavedKey);
    });
    // There may be room now.
    saveAll();
  }
}

const saveAll = () => opened.forEach((conversation) => conversation.save());

/** `{ id, title, isRunning }` of each that has something in it, stored or not, the latest first. */
export async function summaries() {
  const heads = new Map((await store.list().catch(() => [])).map((head) => [head.id, head]));
  for (const conversation of opened) if (conversation.isUnsaved) heads.set(conversation.id, conversation);
  const summary = ({ id, labels }) => ({ id, title: titleOf(labels), isRunning: Boolean(find(id)?.running) });
  return [...heads.values()].sort((a, b) => b.updated - a.updated).map(summary).filter(({ title }) => title);
}

tabs.onmessage = ({ data: id }) => {
  find(id)?.refresh();
  announce("list");
};
const rescueAll = () => [...opened].map((conversation) => conversation.rescue()).every(Boolean);
addEventListener("beforeunload", (event) => rescueAll() || event.preventDefault());
addEventListener("pagehide", rescueAll);
// A phone ends a hidden tab without telling it.
document.addEventListener("visibilitychange", () => document.hidden && (rescueAll(), saveAll()));
