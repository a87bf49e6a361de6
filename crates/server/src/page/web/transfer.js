// Conversations as files: Markdown to read, and JSON with everything, to bring into another browser.

import { Conversation, newId, shownOf, summaries, textOf, titleOf } from "./conversation.js";
import { element, notify } from "./dom.js";
import { isPicture, picturesOf } from "./pictures.js";
import { FORMAT } from "./store.js";

const KIND = "redlite-conversations";

function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export function exportMarkdown({ labels, turns, draft }) {
  const section = (turn) => {
    const version = shownOf(turn);
    const reasoning = version.reasoning ? [version.reasoning.trim().replace(/^/gm, "> ")] : [];
    const pictures = picturesOf(version).map(({ image_url }) => `![Picture](${image_url.url})`);
    return [`## ${turn.role === "user" ? "You" : (version.model ?? "Assistant")}`, ...reasoning, ...pictures, textOf(version)];
  };
  const blocks = [`# ${titleOf(labels)}`, ...turns.filter(shownOf).flatMap(section), ...(draft ? ["## Draft", draft] : [])];
  const name = titleOf(labels).match(/[\p{L}\p{M}\p{N}]+/gu)?.join(" ") ?? "Conversation";
  download(`${name}.md`, "text/markdown", `${blocks.join("\n\n")}\n`);
}

const openAll = async () => Promise.all((await summaries()).map(({ id }) => Conversation.open(id)));

export async function exportAll() {
  const conversations = (await openAll()).map(({ values }) => values);
  download(`${KIND}.json`, "application/json", JSON.stringify({ kind: KIND, format: FORMAT, conversations }, null, 1));
}

const areTexts = (...values) => values.every((value) => typeof (value ?? "") === "string");
const isList = (list, test) => Array.isArray(list) && list.every((item) => item && test(item));
const isPart = (part) => (part.type === "image_url" ? isPicture(part) : areTexts(part.text));
const isVersion = ({ content, reasoning, note }) => isList(content, isPart) && areTexts(reasoning, note);
const isTurn = ({ role, versions, shown, error, editing }) =>
  ["user", "assistant"].includes(role) &&
  isList(versions, isVersion) &&
  areTexts(error, editing) &&
  Number.isInteger(shown) &&
  (shown in versions || (shown === 0 && role === "assistant"));

function parse(text) {
  const { kind, format, conversations } = JSON.parse(text) ?? {};
  if (kind !== KIND) throw new Error("it is not from “Export all”");
  if (format !== FORMAT) throw new Error(`it has format ${format}, and this version of Red Lite reads ${FORMAT}`);
  const isWhole = ({ name, draft, turns, attached = [] }) => areTexts(name, draft) && isList(turns, isTurn) && isList(attached, isPicture);
  if (!isList(conversations, isWhole)) throw new Error("it is damaged");
  return conversations;
}

/** Adds the file's conversations, but for those that are here already. It replaces none. */
export async function importFile(file) {
  try {
    const key = (values) => JSON.stringify(values, (name, value) => (name === "id" ? undefined : value));
    const present = new Set((await openAll()).map(({ values }) => key(values)));
    const fresh = parse(await file.text()).filter((values) => !present.has(key(values)));
    for (const { name, draft, turns, attached } of fresh.reverse()) {
      const renamed = turns.map((turn) => ({ ...turn, id: newId() }));
      await Conversation.from({ name: name ?? "", draft: draft ?? "", turns: renamed, attached }).save();
    }
    notify("import", `Conversations added from ${file.name}: ${fresh.length}.`);
  } catch (error) {
    notify("import", `Nothing was imported from ${file.name}: ${error instanceof SyntaxError ? "it is not JSON" : error.message}.`);
  }
}
