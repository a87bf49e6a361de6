// What of a conversation the model gets, and how full that leaves its context.

import { call } from "./client.js";
import { shownOf, textOf, textPart } from "./conversation.js";
import { $, count, setText } from "./dom.js";
import { options, settings } from "./settings.js";
import { isLoaded, server } from "./status.js";

/** Leaving out early turns makes the model read the rest again, so enough go to make room for several more. */
const FILL_AFTER_TRIM = 0.75;
const NEARLY_FULL = 0.9;
/** Milliseconds without a change before the server is asked to count. */
const PAUSE = 400;

export const isSent = (turn) => !turn.leftOut && shownOf(turn)?.content.some((part) => part.text !== "");

/** The body of a request for what follows `turns`. Some templates refuse two turns of one role in a row, so they are joined. */
export function request(turns, draft, attached = []) {
  const messages = settings.system.value.trim() ? [{ role: "system", content: [textPart(settings.system.value)] }] : [];
  const sent = turns.filter(isSent).map((turn) => ({ role: turn.role, content: shownOf(turn).content }));
  if (draft !== undefined) sent.push({ role: "user", content: [...attached, textPart(draft)] });
  for (const { role, content } of sent) {
    if (messages.at(-1)?.role === role) messages.at(-1).content.push(textPart("\n\n"), ...content);
    else messages.push({ role, content: [...content] });
  }
  for (const message of messages) {
    if (message.content.every((part) => part.type === "text")) message.content = textOf(message);
  }
  return { model: server.model, messages, ...options() };
}

async function tokensOf(body, signal) {
  try {
    return (await (await call("v1/chat/completions/input_tokens", body, signal)).json()).input_tokens;
  } catch (error) {
    if (error.status === 413) return Infinity;
    throw error;
  }
}

export const isOverflow = (error) => error.code === "context_length_exceeded" || error.status === 413;

/** After an overflow, leaves out the oldest turns. If the last is too long by itself, it leaves that out, and throws. */
export async function makeRoom(turns, overflow, signal) {
  const context = Number(overflow.said.match(/context length is (\d+)/)?.[1] ?? server.status?.context ?? Infinity);
  const sent = turns.filter(isSent);
  const starts = sent.flatMap((turn, at) => (turn.role === "user" ? [at] : []));
  const from = (start) => tokensOf(request(sent.slice(starts[start])), signal);
  const alone = await from(starts.length - 1);
  if (alone >= context || sent.length === 1) {
    if ((await tokensOf(request([], ""), signal)) >= context) {
      throw new Error(`The system prompt alone fills the context of ${count(context)} tokens. Shorten it in Settings.`);
    }
    sent[starts.at(-1)].leftOut = true;
    const size = alone < Infinity ? `makes ${count(alone)} tokens, and the context holds ${count(context)}` : "is too large";
    throw new Error(`Your message ${size}, so it was left out. Edit it to be shorter, or go on without it.`);
  }
  let [low, high] = [0, starts.length - 1];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((await from(middle)) <= FILL_AFTER_TRIM * context) high = middle;
    else low = middle + 1;
  }
  for (const turn of sent.slice(0, starts[low])) turn.leftOut = true;
}

function showMeter(tokens) {
  const context = server.status?.context;
  const amount = tokens < Infinity ? count(tokens) : "too many";
  const more = tokens >= context ? ": what does not fit will be left out" : "";
  setText($("fill-text"), context ? `${amount} of ${count(context)} tokens${more}` : tokens ? `${amount} tokens` : "");
  $("fill").classList.toggle("full", tokens >= NEARLY_FULL * context);
  $("fill-bar").parentNode.hidden = !context;
  $("fill-bar").style.width = `${Math.min(100, (100 * tokens) / context)}%`;
}

let [timer, counting] = [0, null];

/** Shows what the next request would take, draft included. Counting would load a model, so that is done only with one. */
export function measure({ turns, draft, attached, running }) {
  clearTimeout(timer);
  counting?.abort();
  if (running) return running.version.tokens && showMeter(running.version.tokens);
  if (!draft && !attached && !turns.some(isSent)) return showMeter(0);
  if (!isLoaded()) return showMeter(turns.filter(isSent).map(shownOf).findLast(({ tokens }) => tokens)?.tokens ?? 0);
  const { signal } = (counting = new AbortController());
  const unknown = () => signal.aborted || setText($("fill-text"), "");
  timer = setTimeout(() => tokensOf(request(turns, draft, attached), signal).then(showMeter, unknown), PAUSE);
}
