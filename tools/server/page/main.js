/** Runs the page: it turns what the user does into requests and stored chats, and draws the result. */

import { Client, SpeedMeter } from "./api.js";
import { Tray } from "./images.js";
import { Keys, Settings } from "./settings.js";
import { ImageStore, Store, emptyChat, imagesOf } from "./store.js";
import { Transcript, fromTemplate, setText } from "./transcript.js";

/** While a reply streams, the pause between drawings is at least this long. */
const SHORTEST_PAUSE_MILLISECONDS = 30;
/** It is also this many times as long as the last drawing took, so that a huge reply leaves time for the user's input. */
const PAUSE_PER_DRAWING = 4;
/** The `keyCode` of a key that an input method has taken. Safari sets only this on the Enter that ends a composition. */
const IME_KEY_CODE = 229;

const sidebar = document.querySelector("#sidebar");
const chatList = document.querySelector("#chats");
const newChatButton = document.querySelector("#new-chat");
const draft = document.querySelector("#draft");
const sendButton = document.querySelector("#send");

const store = new Store();
const imageStore = new ImageStore();
const client = new Client(new Keys());
const settings = new Settings(() => notify("The browser cannot store the settings, so they last until this tab closes."), drawTray);
const transcript = new Transcript(imageStore, regenerate);
const tray = new Tray(notify, announce);

/** For each chat that is getting a reply, the AbortController that stops it. A reply goes on while another chat is open. */
const streams = new Map();
let openChat = emptyChat();
let isDrawingPlanned = false;
let drawingMilliseconds = 0;

// Replies.

async function send() {
  const chat = openChat;
  const hasEveryFile = await tray.settle();
  if (!hasEveryFile || chat !== openChat) return;
  const content = draft.value;
  const attached = tray.images;
  const isEmpty = content.trim() === "" && attached.length === 0;
  if (isEmpty || streams.has(chat) || !settings.check()) return;
  setDraft("");
  tray.clear();
  const images = attached.map((image) => imageStore.hold(image));
  chat.messages.push(images.length > 0 ? { role: "user", content, images } : { role: "user", content });
  // A tab that closes during the reply has time to save the chat, but not its images.
  imageStore.keep(images).then(drawProblems);
  const hasBegun = await addReply(chat);
  if (!hasBegun) {
    // The message goes back to be edited. Left in the chat, one that is too long would make every later request fail.
    chat.messages.pop();
    setDraft([content, draft.value].filter((text) => text !== "").join("\n\n"));
    tray.restore(attached);
  }
  finish(chat);
  if (!hasBegun) discardImages(images);
}

/** Replaces the last reply. If the request fails or is stopped before any text has come, the old reply stays. */
async function regenerate() {
  const chat = openChat;
  if (streams.has(chat) || !settings.check()) return;
  const oldReply = chat.messages.pop();
  const position = chat.messages.length;
  const hasBegun = await addReply(chat);
  if (!hasBegun || !hasText(chat.messages[position])) chat.messages[position] = oldReply;
  finish(chat);
}

/** Streams a reply into a chat. If the request fails before any text has come, it adds nothing and resolves to false. */
async function addReply(chat) {
  const earlier = [...chat.messages];
  const reply = { role: "assistant", content: "", reasoning: "" };
  const controller = new AbortController();
  chat.messages.push(reply);
  streams.set(chat, controller);
  store.markChanged(chat);
  notify("");
  announce("The model is replying.");
  draw();
  transcript.scrollToEnd();
  try {
    await receive(reply, earlier, controller.signal);
  } catch (error) {
    reply.ending = controller.signal.aborted ? "stopped" : "failed";
    if (reply.ending === "failed") reply.error = error.message;
  }
  streams.delete(chat);
  announce("The reply has ended.");
  learnCapabilities(reply.model);
  if (hasText(reply) || reply.ending !== "failed") return true;
  chat.messages.pop();
  notify(reply.error);
  return false;
}

function hasText(reply) {
  return reply.content !== "" || reply.reasoning !== "";
}

/** A request's `messages`: the system prompt, and the chat so far. */
async function promptOf(earlier) {
  const messages = [];
  if (settings.systemPrompt.trim() !== "") messages.push({ role: "system", content: settings.systemPrompt });
  for (const message of earlier) {
    const { role, reasoning } = message;
    const content = await contentOf(message);
    messages.push(reasoning ? { role, content, reasoning_content: reasoning } : { role, content });
  }
  return messages;
}

/** A message's text, or parts if it has images. The chat goes on without an image that is lost. */
async function contentOf({ content, images = [] }) {
  const parts = [];
  for (const { id } of images) {
    const url = await imageStore.url(id);
    if (url) parts.push({ type: "image_url", image_url: { url } });
    else notify("Not all the images of this chat are in the browser's storage. The model is shown only those that are.");
  }
  if (parts.length === 0) return content;
  return content.trim() === "" ? parts : [...parts, { type: "text", text: content }];
}

/** Fills the reply to the `earlier` messages as its chunks come. */
async function receive(reply, earlier, signal) {
  if (!settings.model) await loadModels();
  reply.model = settings.model;
  const messages = await promptOf(earlier);
  const hasImages = messages.some((message) => Array.isArray(message.content));
  if (hasImages && settings.can(reply.model, "vision") === false) {
    throw new Error(`${reply.model} takes no images. Choose another model, or a chat and a message that have none.`);
  }
  const meter = new SpeedMeter();
  for await (const chunk of client.chat({ model: reply.model, messages, ...settings.sampling }, signal)) {
    const choice = chunk.choices?.[0];
    reply.content += choice?.delta?.content ?? "";
    reply.reasoning += choice?.delta?.reasoning_content ?? "";
    reply.ending ??= choice?.finish_reason ?? undefined;
    reply.speed = meter.measure(chunk);
    planDrawing();
  }
}

async function loadModels(options) {
  settings.offerModels(await client.models(options));
  drawTray();
  if (!settings.model) throw new Error("This server has no model that can chat. Its models only embed or rerank texts.");
}

/** A request loads its model, and only then does the model's card say what it can do. The next request tries again. */
function learnCapabilities(model) {
  const isUnknown = model && settings.can(model, "completion") === undefined;
  if (isUnknown) loadModels({ asksForKey: false }).catch(() => {});
}

function stop() {
  streams.get(openChat)?.abort();
}

// Chats.

/** Stores a chat whose request has ended. */
function finish(chat) {
  if (chat.messages.length > 0) {
    save(chat);
  } else {
    store.remove(chat);
    if (chat === openChat) openChat = emptyChat();
  }
  draw();
}

function save(chat) {
  const isCopy = store.save(chat);
  if (isCopy) notify("Another tab changed this chat too, so this tab's version is kept as a copy.");
  if (streams.has(chat)) store.markChanged(chat);
  imageStore.keep(imagesOf(chat)).then(drawProblems);
}

/** Deletes those of these images that no chat has any more. That may make room for others. */
async function discardImages(images) {
  await imageStore.remove(store.unusedImages(images.map((image) => image.id)));
  await imageStore.keepRefused();
  drawProblems();
}

/** Deletes the images of chats that were never saved, or were deleted as damaged records. */
async function discardOrphans() {
  const ids = await imageStore.oldIds();
  await imageStore.remove(store.unusedImages(ids));
}

/** Saves the replies that are still coming, because a hidden tab may be closed without warning. */
function saveStreams() {
  for (const chat of streams.keys()) save(chat);
  draw();
}

function open(chat) {
  openChat = chat;
  sidebar.hidePopover();
  notify("");
  draw();
  transcript.scrollToEnd();
  draft.focus();
}

/** The chat that the address names after its `#`, or else a new one. */
function chatInAddress() {
  return store.chats.find((chat) => `#${chat.id}` === location.hash) ?? emptyChat();
}

function remove(chat) {
  if (!confirm(`Delete “${chat.title}”?`)) return;
  streams.get(chat)?.abort();
  streams.delete(chat);
  store.remove(chat);
  followStore();
  if (chat.messages) discardImages(imagesOf(chat));
  newChatButton.focus();
}

/** Shows what the store has now. The open chat may be gone, or another tab may have saved a newer version of it. */
function followStore() {
  store.refresh();
  // A deletion may have made room.
  for (const chat of store.refused) save(chat);
  if (!store.chats.includes(openChat)) openChat = chatInAddress();
  draw();
}

async function download() {
  const backup = { ...store.backup(), images: {} };
  for (const { id } of backup.chats.flatMap(imagesOf)) backup.images[id] = (await imageStore.url(id)) ?? null;
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(backup, null, 2)], { type: "application/json" }));
  link.download = "hipc-chats.json";
  link.click();
  URL.revokeObjectURL(link.href);
}

// Drawing.

function draw() {
  const isStreaming = streams.has(openChat);
  setText(sendButton, isStreaming ? "Stop" : "Send");
  drawProblems();
  drawChatList();
  transcript.show(openChat.messages, isStreaming);
  const hash = openChat.messages.length > 0 ? `#${openChat.id}` : "";
  if (hash !== location.hash) history.replaceState(null, "", hash || location.pathname);
}

function drawProblems() {
  setText(document.querySelector("#storage-notice"), [...store.problems, ...imageStore.problems].join("\n"));
}

/** A model that is not loaded yet may be able to see. */
function drawTray() {
  const isBlind = settings.can(settings.model, "vision") === false;
  tray.setRefusal(isBlind ? `${settings.model} takes no images. To attach one, choose a model that can see.` : "");
}

/** Draws the open chat's messages soon, once for all the chunks that have come by then. */
function planDrawing() {
  if (isDrawingPlanned) return;
  isDrawingPlanned = true;
  const pause = Math.max(SHORTEST_PAUSE_MILLISECONDS, PAUSE_PER_DRAWING * drawingMilliseconds);
  setTimeout(() => {
    isDrawingPlanned = false;
    const start = performance.now();
    transcript.show(openChat.messages, streams.has(openChat));
    drawingMilliseconds = performance.now() - start;
  }, pause);
}

/** Rows are reused, so a reply that ends does not take the keyboard's focus out of the list. */
function drawChatList() {
  const entries = [...store.chats, ...store.unreadable];
  while (chatList.children.length > entries.length) chatList.lastElementChild.remove();
  while (chatList.children.length < entries.length) chatList.append(fromTemplate("#chat-row"));
  for (const [at, entry] of entries.entries()) {
    const [openButton, deleteButton] = chatList.children[at].children;
    setText(openButton, entry.title);
    openButton.disabled = store.unreadable.includes(entry);
    openButton.ariaCurrent = String(entry === openChat);
    openButton.onclick = () => open(entry);
    deleteButton.ariaLabel = `Delete ${entry.title}`;
    deleteButton.onclick = () => remove(entry);
  }
}

/** Shows a problem above the draft. An empty text takes it away. */
function notify(text) {
  setText(document.querySelector("#notice"), text);
}

/** Tells a screen reader what has happened. */
function announce(text) {
  setText(document.querySelector("#announcement"), text);
}

function setDraft(text) {
  draft.value = text;
  fitDraft();
}

/** Makes the draft as tall as its text, up to the style sheet's limit. */
function fitDraft() {
  draft.style.height = "auto";
  draft.style.height = `${draft.scrollHeight}px`;
}

// Events.

function isComposing(event) {
  return event.isComposing || event.keyCode === IME_KEY_CODE;
}

draft.addEventListener("input", fitDraft);
draft.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => {
  const hasOverlay = document.querySelector("dialog[open], :popover-open") !== null;
  if (event.key === "Escape" && !hasOverlay && !isComposing(event)) stop();
});
sendButton.addEventListener("click", () => (streams.has(openChat) ? stop() : send()));
newChatButton.addEventListener("click", () => open(emptyChat()));
document.querySelector("#download").addEventListener("click", download);
document.addEventListener("visibilitychange", () => {
  if (document.hidden) saveStreams();
});
window.addEventListener("pagehide", saveStreams);
window.addEventListener("beforeunload", (event) => {
  if (store.refused.length > 0 || imageStore.hasRefused) event.preventDefault();
});
window.addEventListener("storage", followStore);
window.addEventListener("hashchange", () => open(chatInAddress()));

open(chatInAddress());
loadModels().catch((error) => notify(error.message));
discardOrphans();
