// The page's entry: which conversation is shown, and the box to write in. The address holds the conversation's id.

import { answer } from "./answer.js";
import { measure } from "./context.js";
import { Conversation, conversations, newTurn, textPart } from "./conversation.js";
import { $, perFrame } from "./dom.js";
import { showList } from "./list.js";
import "./panel.js";
import { showPictures, takePictures } from "./pictures.js";
import { follow } from "./scroll.js";
import { server, watch } from "./status.js";
import { showTurns } from "./turns.js";

/** Stop takes the place of Send, so for so many milliseconds a click on it is the rest of a double one. */
const DOUBLE_CLICK = 400;

let [current, shownId, sendClicked] = [null, null, -Infinity];

function paint() {
  if (!current) return;
  if (current.isDeleted) return startNew("replaceState");
  // A conversation gets a new id when it collides with another tab's.
  if (current.id !== shownId) {
    history.replaceState(null, "", `#${(shownId = current.id)}`);
    showList();
  }
  if ($("input").value !== current.draft) $("input").value = current.draft;
  $("send").hidden = Boolean(current.running);
  $("stop").hidden = !current.running;
  showPictures($("attached"), current.attached ?? [], detach);
  showTurns(current);
  measure(current);
}

function detach(picture) {
  const left = current.attached.filter((other) => other !== picture);
  current.attached = left.length ? left : undefined;
  current.change("attached");
}

function show(conversation) {
  [current, shownId] = [conversation, conversation.id];
  $("input").disabled = false;
  paint();
  follow();
  showList();
  // A phone's keyboard would cover what there is to read.
  if (!conversation.turns.length || matchMedia("(hover)").matches) $("input").focus();
}

function startNew(how) {
  const conversation = new Conversation();
  history[how](null, "", `#${conversation.id}`);
  show(conversation);
}

async function openAddressed() {
  const { hash } = location;
  if (!hash) return startNew("replaceState");
  await recovered;
  const conversation = await Conversation.open(hash.slice(1));
  if (hash === location.hash) show(conversation);
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (!(current?.draft.trim() || current?.attached) || current.running) return;
  // The first line's indentation is part of pasted code.
  const text = current.draft.replace(/^\s*\n/, "").trimEnd();
  current.turns = current.turns.filter(({ versions }) => versions.length);
  current.turns.push(newTurn("user", { content: [...(current.attached ?? []), textPart(text)] }));
  current.change("draft", "turns", ...(current.attached ? ["attached"] : []));
  [current.draft, current.attached] = ["", undefined];
  answer(current);
  paint();
  follow();
});
$("input").addEventListener("input", ({ target }) => {
  current.draft = target.value;
  current.change("draft");
});
$("input").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("send").addEventListener("click", ({ timeStamp }) => (sendClicked = timeStamp));
$("stop").addEventListener("click", ({ detail, timeStamp }) => {
  if (detail < 2 && timeStamp - sendClicked > DOUBLE_CLICK) current.running?.stop();
});
$("new-chat").addEventListener("click", () => startNew("pushState"));
takePictures(() => current);

const repaint = perFrame(paint);
conversations.addEventListener("change", repaint);
server.addEventListener("change", repaint);
$("settings").addEventListener("close", repaint);
addEventListener("hashchange", openAddressed);

// A browser that refuses storage has nothing to recover, and says so at the first change.
const recovered = Conversation.recover().catch(() => {});
openAddressed();
watch();
