/**
 * Keeps chats in the browser's localStorage, one record for each.
 *
 * A record is never overwritten. Saving a chat writes it under a new key, and only then removes the record that it came
 * from. So a failed save leaves the old record, and two tabs that change the same chat end up with two chats.
 */

/** The format of a record: `{ version, id, title, updated, messages }`. */
const VERSION = 1;
const PREFIX = "hipc.chat.";
const TITLE_CHARACTERS = 60;

const DISABLED = "This browser does not let the page store chats. They last until this tab closes, so download any that you need.";
const FULL = "The browser's storage is full, so the latest messages are only in this tab. Delete older chats, or download them all.";
const DAMAGED = { title: "Damaged chat", advice: "A stored chat is damaged. It is left as it is, and “Download chats” includes it." };
const LATER = { title: "Chat from a later version", advice: "A stored chat is from a later version of hipc. It is left as it is." };

/**
 * A chat with no messages yet. Its `key` will name the record that it was last read from or saved as.
 *
 * A message has a `role` and a `content`. A reply also has `reasoning`, and may have `model`, `ending`, `error` and `speed`.
 */
export function emptyChat() {
  return { id: randomId(), key: null, title: "", updated: 0, messages: [] };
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
    chat.title ||= titleFor(chat.messages[0].content);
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

  /** Everything as JSON, with unsaved chats and the raw text of the records that cannot be opened. */
  backup() {
    const unreadable = this.unreadable.map((record) => this.#storage.getItem(record.key));
    return JSON.stringify({ chats: this.chats.map(recordOf), unreadable }, null, 2);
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
  if (message.role === "user") return true;
  const { reasoning, model = "", ending = "", error = "", speed } = message;
  const hasUsableSpeed = speed === undefined || [speed?.tokens, speed?.perSecond].every(Number.isFinite);
  return message.role === "assistant" && [reasoning, model, ending, error].every(isText) && hasUsableSpeed;
}

function isText(value) {
  return typeof value === "string";
}

function titleFor(question) {
  const characters = [...question.trim().replace(/\s+/g, " ")];
  return characters.slice(0, TITLE_CHARACTERS).join("");
}

/** `crypto.randomUUID` would do, but a page served over plain HTTP does not have it. */
function randomId() {
  const [number] = crypto.getRandomValues(new BigUint64Array(1));
  return number.toString(36);
}
