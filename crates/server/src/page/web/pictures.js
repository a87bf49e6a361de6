// Pictures: taking them from a paste, a drop or the file dialog, and showing them.

import { $, arrange, button, element, notify } from "./dom.js";
import { server } from "./status.js";

const KINDS = ["image/png", "image/jpeg", "image/webp", "image/gif"];
/** Every turn stores and sends all pictures again, so a larger file is shrunk to what the model sees by default. */
const [MOST_BYTES, MOST_PIXELS, QUALITY] = [2 << 20, 4096 * 32 * 32, 0.92];

export const picturesOf = (version) => version?.content.filter((part) => part.type === "image_url") ?? [];
export const isPicture = (part) => /^data:image\/[\w.+-]+;base64,[\w+/=]*$/.test(part.image_url?.url);

const readUrl = (file) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: () => reject(reader.error) });
    reader.readAsDataURL(file);
  });

function shrunk(bitmap) {
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", QUALITY);
}

/** A file as a part of a message. Any kind that the browser can show will do. */
async function partOf(file) {
  const bitmap = await createImageBitmap(file);
  const url = KINDS.includes(file.type) && file.size <= MOST_BYTES ? await readUrl(file) : shrunk(bitmap);
  bitmap.close();
  return { type: "image_url", image_url: { url } };
}

async function attach(conversation, files) {
  if (server.status?.pictures === false) {
    return notify("picture", `${server.status.model} reads only text. Pictures need a model that has an mmproj file.`);
  }
  notify("picture");
  for (const file of files) {
    try {
      const part = await partOf(file);
      conversation.attached = [...(conversation.attached ?? []), part];
      conversation.change("attached");
    } catch {
      notify("picture", `${file.name} is not a picture that this browser can read. Use PNG, JPEG, WebP or GIF.`);
    }
  }
}

/** Attaches what is pasted, dropped or chosen to the conversation that `current` gives. */
export function takePictures(current) {
  const take = (event, files) => {
    if (!files.length || !current()) return;
    event.preventDefault();
    attach(current(), [...files]);
  };
  // Office programs add a picture of the text that they copy.
  const isText = ({ types }) => types.includes("text/plain") && types.includes("text/html");
  addEventListener("paste", (event) => isText(event.clipboardData) || take(event, event.clipboardData.files));
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => take(event, event.dataTransfer.files));
  $("attach").addEventListener("click", () => $("picture-files").click());
  $("picture-files").addEventListener("change", (event) => (take(event, event.target.files), (event.target.value = "")));
  server.addEventListener("status", () => server.status && ($("attach").hidden = !server.status.pictures));
}

const nodes = new WeakMap();

/** Shows parts in a strip. With `remove`, each has a button that calls it. */
export function showPictures(strip, parts, remove) {
  const shown = nodes.get(strip) ?? new Map();
  const make = (part) => {
    const buttons = remove ? [button("×", () => remove(part), { ariaLabel: "Remove this picture" })] : [];
    return element("span", {}, element("img", { src: part.image_url.url, alt: "Picture" }), ...buttons);
  };
  nodes.set(strip, new Map(parts.map((part) => [part, shown.get(part) ?? make(part)])));
  arrange(strip, [...nodes.get(strip).values()]);
  strip.hidden = !parts.length;
}
