// Conversations in IndexedDB, format 1.
//
// `heads` has what the list shows of each: `{ id, updated, labels }`. `fields` has `{ value, writer, revision }` under
// `[id, name]`, so that typing a draft neither rewrites the turns nor collides with a tab that is adding to them.

export const FORMAT = 1;
export const FIELDS = ["name", "draft", "turns", "attached"];

const result = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let connection = null;

async function connect() {
  const request = indexedDB.open("redlite", FORMAT);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("heads", { keyPath: "id" });
    request.result.createObjectStore("fields");
  };
  const database = await result(request);
  database.onclose = database.onversionchange = () => (database.close(), (connection = null));
  return database;
}

/** Gives what `work` gives, once all that it wrote is stored. If it fails, none is. */
async function transact(mode, work) {
  const database = await (connection ??= connect()).catch((error) => {
    connection = null;
    throw error;
  });
  const transaction = database.transaction(["heads", "fields"], mode);
  const ended = new Promise((resolve, reject) => {
    transaction.oncomplete = resolve;
    transaction.onabort = () => reject(transaction.error);
  });
  const worked = work(transaction.objectStore("heads"), transaction.objectStore("fields")).catch((error) => {
    if (!transaction.error) transaction.abort();
    throw transaction.error ?? error;
  });
  return (await Promise.all([worked, ended]))[0];
}

export const stamp = (field) => field && `${field.writer} ${field.revision}`;
const fieldsOf = (id, fields, names) => Promise.all(names.map((name) => result(fields.get([id, name]))));

export const list = () => transact("readonly", (heads) => result(heads.getAll()));

/** The fields in the order of `FIELDS`, each undefined if there is no such conversation. */
export const read = (id) => transact("readonly", (_, fields) => fieldsOf(id, fields, FIELDS));

/**
 * Stores the `values` that are `changed`, or all if the conversation is not there, and gives their names. It gives null,
 * and stores nothing, if another writer has changed one of them since it had its stamp in `seen`.
 */
export const write = ({ id, writer, revision, values, labels, changed, seen, updated }) =>
  transact("readwrite", async (heads, fields) => {
    const head = await result(heads.get(id));
    const names = head ? changed : FIELDS;
    const stored = await fieldsOf(id, fields, names);
    if (stored.some((field, at) => field && field.writer !== writer && stamp(field) !== seen[names[at]])) return null;
    const newer = names.filter((_, at) => !(stored[at]?.writer === writer && stored[at].revision >= revision));
    for (const name of newer) fields.put({ value: values[name], writer, revision }, [id, name]);
    const written = Object.fromEntries(newer.map((name) => [name, labels[name]]));
    heads.put({ id, updated: Math.max(updated, head?.updated ?? 0), labels: { ...head?.labels, ...written } });
    return names;
  });

export const remove = (id) =>
  transact("readwrite", async (heads, fields) => {
    heads.delete(id);
    for (const name of FIELDS) fields.delete([id, name]);
  });
