/**
 * Keeps chats in the browser's localStorage, one record for each.
 *
 * A record is never overwritten. Saving a chat writes it under a new key, and only then removes the record that it came
 * from. So a failed save leaves the old record, and two tabs that change the same chat end up with two chats.
 *
 * One photo could fill localStorage. So a record only names its images, and they are kept in IndexedDB.
 */

/** The format of a record: `{ version, id, title, updated, messages }`. */
const VERSION = 1;
const PREFIX = "hipc.chat.";
const TITLE_CHARACTERS = 60;
const DATABASE = "hipc";
const IMAGES = "images";
/** An image that no record names may belong to a chat that another tab has yet to save. It is left alone for this long. */
const ORPHAN_MILLISECONDS = 24 * 60 * 60 * 1000;

const DISABLED = "This browser does not let the page store chats. They last until this tab closes, so download any that you need.";
const FULL = "The browser's storage is full, so the latest messages are only in this tab. Delete older chats, or download them all.";
const DAMAGED = { title: "Damaged chat", advice: "A stored chat is damaged. It is left as it is, and “Download chats” includes it." };
const LATER = { title: "Chat from a later version", advice: "A stored chat is from a later version of hipc. It is left as it is." };

/**
 * A chat with no messages yet. Its `key` will name the record that it was last read from or saved as.
 *
 * A message has a `role` and a `content`. A reply also has `reasoning`, and may have `model`, `ending`, `error` and `speed`.
 * A user's message may have `images`, each as `{ id, name, width, height }`.
 */
export function emptyChat() {
  return { id: randomId(), key: null, title: "", updated: 0, messages: [] };
}

export function imagesOf(chat) {
  return chat.messages.flatMap((message) => message.images ?? []);
}

/** It begins with the time at which it was made. */
export function imageId() {
  return `${Date.now()}-${randomId()}`;
}

/** The chats that this tab knows: the stored ones, and its own unsaved ones. */
export class Store {
  #chats = new Set();
  /** Chats that differ from their records. Other tabs cannot take these away. */
  #changed = new Set();
  /** Changed chats that the browser has refused to save. */
  #refused = new Set();
  /** Null if the browser forbids storage. */
  #storage = openStorage();
  /** Records that cannot be opened, as `{ key, title, advice }`. */
  unreadable = [];

  constructor() {
    this.refresh();
  }

  /** The chats, with the one that changed last in front. */
  get chats() {
    return [...this.#chats].sort((first, second) => second.updated - first.updated);
  }

  /** The chats that closing the tab would lose messages from. */
  get refused() {
    return [...this.#refused];
  }

  /** Sentences for the user on what is wrong with the storage. */
  get problems() {
    if (!this.#storage) return [DISABLED];
    const problems = new Set(this.unreadable.map((record) => record.advice));
    if (this.#refused.size > 0) problems.add(FULL);
    return [...problems];
  }

  /** Catches up with what other tabs have saved and deleted. */
  refresh() {
    const unread = new Set(this.#keys());
    for (const chat of this.#chats) {
      const isStored = unread.delete(chat.key);
      if (!isStored && !this.#changed.has(chat)) this.#chats.delete(chat);
    }
    this.unreadable = [];
    for (const key of unread) this.#read(key);
  }

  /** Notes that a chat is being changed. Its first message gives it a title. */
  markChanged(chat) {
    chat.title ||= titleFor(chat.messages[0]);
    chat.updated = Date.now();
    this.#chats.add(chat);
    this.#changed.add(chat);
  }

  /** Saves a changed chat. If another tab has changed it too, this one becomes a copy, and the result is true. */
  save(chat) {
    if (!this.#changed.has(chat)) return false;
    this.refresh();
    const isCopy = this.chats.some((other) => other !== chat && other.id === chat.id);
    if (isCopy) {
      chat.id = randomId();
      chat.title = `Copy of ${chat.title}`;
    }
    if (this.#write(chat)) {
      this.#changed.delete(chat);
      this.#refused.delete(chat);
    } else {
      this.#refused.add(chat);
    }
    return isCopy;
  }

  /** Deletes a chat, or a record that cannot be opened. */
  remove(chat) {
    if (chat.key) this.#storage.removeItem(chat.key);
    this.#changed.delete(chat);
    this.#refused.delete(chat);
    this.refresh();
  }

  /** Everything but the images, with unsaved chats and the raw text of the records that cannot be opened. */
  backup() {
    return { chats: this.chats.map(recordOf), unreadable: this.#unreadableTexts() };
  }

  /** Those of these images that no chat has, and that no unreadable record may have. */
  unusedImages(ids) {
    const used = new Set(this.chats.flatMap(imagesOf).map((image) => image.id));
    const texts = this.#unreadableTexts();
    return ids.filter((id) => !used.has(id) && !texts.some((text) => text?.includes(id)));
  }

  #unreadableTexts() {
    return this.unreadable.map((record) => this.#storage.getItem(record.key));
  }

  #keys() {
    return Object.keys(this.#storage ?? {}).filter((key) => key.startsWith(PREFIX));
  }

  #read(key) {
    const record = parse(this.#storage.getItem(key));
    if (record?.version > VERSION) {
      this.unreadable.push({ key, ...LATER });
    } else if (isRecord(record)) {
      const { id, title, updated, messages } = record;
      this.#chats.add({ id, key, title, updated, messages });
    } else {
      this.unreadable.push({ key, ...DAMAGED });
    }
  }

  /** Returns whether the browser took the record. */
  #write(chat) {
    if (!this.#storage) return false;
    const key = PREFIX + randomId();
    try {
      this.#storage.setItem(key, JSON.stringify(recordOf(chat)));
    } catch {
      return false;
    }
    if (chat.key) this.#storage.removeItem(chat.key);
    chat.key = key;
    return true;
  }
}

/** The `data:` URL of each image, by its id. A copy of a chat shares the images of its original. */
export class ImageStore {
  /** A promise, of null if the browser forbids it or if there are no stored chats for it to serve. */
  #database = openStorage() ? openDatabase() : Promise.resolve(null);
  /** The URLs that this tab has been given or has read. */
  #urls = new Map();
  /** The names of the images that the browser has refused to store, by their ids. */
  #refused = new Map();

  /** Whether closing the tab would lose an image. */
  get hasRefused() {
    return this.#refused.size > 0;
  }

  /** Sentences for the user on what is wrong with the storage. */
  get problems() {
    if (!this.hasRefused) return [];
    const names = [...this.#refused.values()].map((name) => `“${name}”`).join(", ");
    return [`The browser could not store these images, so they are only in this tab: ${names}. “Download chats” includes them.`];
  }

  /** Takes an image with its `url`, and returns it as a message has it. */
  hold({ url, ...image }) {
    this.#urls.set(image.id, url);
    return image;
  }

  /** Resolves to undefined if the image is lost. */
  async url(id) {
    if (!this.#urls.has(id)) {
      const url = await this.#transact("readonly", (table) => table.get(id)).catch(() => undefined);
      if (isText(url) && url.startsWith("data:")) this.#urls.set(id, url);
    }
    return this.#urls.get(id);
  }

  /** Stores those of these images that only this tab has: new ones, refused ones, and any that another tab has deleted. */
  async keep(images) {
    const keepOne = async ({ id, name }) => {
      const putIfAbsent = (table) => {
        table.count(id).onsuccess = ({ target }) => {
          if (target.result === 0 && this.#urls.has(id)) table.put(this.#urls.get(id), id);
        };
      };
      try {
        await this.#transact("readwrite", putIfAbsent);
        this.#refused.delete(id);
      } catch {
        if (this.#urls.has(id)) this.#refused.set(id, name);
      }
    };
    await Promise.all(images.filter(({ id }) => this.#urls.has(id)).map(keepOne));
  }

  /** Tries again to store the images that were refused. */
  keepRefused() {
    return this.keep([...this.#refused].map(([id, name]) => ({ id, name })));
  }

  /** An image that cannot be deleted now is found again among the `oldIds` of a later visit. */
  async remove(ids) {
    for (const id of ids) {
      this.#urls.delete(id);
      this.#refused.delete(id);
    }
    await this.#transact("readwrite", (table) => ids.forEach((id) => table.delete(id))).catch(() => {});
  }

  /** The stored images whose chats have had time enough to be saved. */
  async oldIds() {
    const ids = await this.#transact("readonly", (table) => table.getAllKeys()).catch(() => []);
    return ids.filter((id) => Date.now() - Number.parseInt(id, 10) > ORPHAN_MILLISECONDS);
  }

  /** Resolves to the result of any request that `work` returns, once the transaction has been committed. */
  async #transact(mode, work) {
    const database = await this.#database;
    if (!database) throw new Error("The browser does not let the page store images.");
    const transaction = database.transaction(IMAGES, mode);
    const request = work(transaction.objectStore(IMAGES));
    return new Promise((resolve, reject) => {
      transaction.oncomplete = () => resolve(request?.result);
      transaction.onabort = () => reject(transaction.error);
    });
  }
}

function openDatabase() {
  const opening = new Promise((resolve, reject) => {
    const request = indexedDB.open(DATABASE);
    request.onupgradeneeded = () => request.result.createObjectStore(IMAGES);
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
  return opening.catch(() => null);
}

function openStorage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}

function parse(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

function recordOf({ id, title, updated, messages }) {
  return { version: VERSION, id, title, updated, messages };
}

function isRecord(record) {
  if (record?.version !== VERSION) return false;
  const hasHeader = isText(record.id) && isText(record.title) && Number.isFinite(record.updated);
  return hasHeader && Array.isArray(record.messages) && record.messages.every(isMessage);
}

function isMessage(message) {
  if (!isText(message?.content)) return false;
  const { images = [] } = message;
  if (!Array.isArray(images) || !images.every(isImage)) return false;
  if (message.role === "user") return true;
  const { reasoning, model = "", ending = "", error = "", speed } = message;
  const hasUsableSpeed = speed === undefined || [speed?.tokens, speed?.perSecond].every(Number.isFinite);
  return message.role === "assistant" && [reasoning, model, ending, error].every(isText) && hasUsableSpeed;
}

function isImage(image) {
  return isText(image?.id) && isText(image.name) && [image.width, image.height].every(Number.isFinite);
}

function isText(value) {
  return typeof value === "string";
}

/** A message that has only images goes by the name of the first. */
function titleFor({ content, images }) {
  const text = content.trim() || (images?.[0]?.name ?? "");
  const characters = [...text.replace(/\s+/g, " ")];
  return characters.slice(0, TITLE_CHARACTERS).join("");
}

/** `crypto.randomUUID` would do, but a page served over plain HTTP does not have it. */
function randomId() {
  const [number] = crypto.getRandomValues(new BigUint64Array(1));
  return number.toString(36);
}
