/** Shows the messages of the open chat, with their buttons. */

import { MarkdownView } from "./markdown.js";

/** How near the end, in pixels, counts as being at the end. */
const END_SLACK = 4;
const COPIED_MILLISECONDS = 1500;
/** A note for each `ending` of a reply that is not a usual one. */
const ENDINGS = new Map([
  ["length", "Reached the token limit"],
  ["stopped", "Stopped"],
  [undefined, "Unfinished"],
]);

/** The scrolling list of messages. It follows a growing reply unless the user has scrolled up or is selecting text. */
export class Transcript {
  #scroller = document.querySelector("#transcript");
  #list = document.querySelector("#messages");
  #views = [];
  #images;
  #onRegenerate;
  #isFollowing = true;
  #lastScrollTop = 0;

  /** `images` is the `ImageStore`. */
  constructor(images, onRegenerate) {
    this.#images = images;
    this.#onRegenerate = onRegenerate;
    this.#list.addEventListener("click", ({ target }) => {
      if (target.matches(".copy-code")) copy(target.closest("figure").querySelector("code").textContent, target);
    });
  }

  /** Brings the list up to date. Messages that are already in it keep their elements. */
  show(messages, isStreaming) {
    this.#noteScrolling();
    const heightBefore = this.#scroller.scrollHeight;
    const firstStale = this.#views.findIndex((view, at) => view.message !== messages[at]);
    if (firstStale >= 0) {
      for (const view of this.#views.splice(firstStale)) view.element.remove();
    }
    for (const message of messages.slice(this.#views.length)) this.#append(message);
    for (const view of this.#views) {
      const isLast = view === this.#views.at(-1);
      view.update?.(isLast, isLast && isStreaming);
    }
    const hasGrown = this.#scroller.scrollHeight > heightBefore;
    if (hasGrown && this.#isFollowing && !this.#hasSelection()) this.scrollToEnd();
  }

  scrollToEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    this.#lastScrollTop = this.#scroller.scrollTop;
    this.#isFollowing = true;
  }

  #append(message) {
    const regenerate = () => {
      // The button is about to go, and would take the keyboard's focus with it.
      this.#scroller.focus();
      this.#onRegenerate();
    };
    const view = message.role === "user" ? questionView(message, this.#images) : new ReplyView(message, regenerate);
    this.#views.push(view);
    this.#list.append(view.element);
  }

  #noteScrolling() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    if (scrollHeight - scrollTop - clientHeight <= END_SLACK) this.#isFollowing = true;
    else if (scrollTop < this.#lastScrollTop) this.#isFollowing = false;
    this.#lastScrollTop = scrollTop;
  }

  #hasSelection() {
    const selection = getSelection();
    return !selection.isCollapsed && this.#list.contains(selection.anchorNode);
  }
}

/** The user's own message, which is shown as it was typed, under its images. */
function questionView(message, images) {
  const element = fromTemplate("#question");
  for (const image of message.images ?? []) showImage(image, images, element.querySelector(".pictures"));
  element.append(message.content);
  return { message, element };
}

/** An image takes its room before it has been read, so the list does not jump. A notice takes the place of a lost one. */
async function showImage({ id, name, width, height }, images, parent) {
  const picture = parent.appendChild(new Image());
  picture.alt = name;
  picture.style.aspectRatio = `${width} / ${height}`;
  const url = await images.url(id);
  if (url) {
    picture.src = url;
    return;
  }
  const notice = document.createElement("p");
  notice.className = "notice";
  notice.textContent = `The image “${name}” is not in this browser's storage.`;
  picture.replaceWith(notice);
}

/** A reply: its folded reasoning, its answer, and a line of buttons and figures. */
class ReplyView {
  element = fromTemplate("#reply");
  #reasoning = new MarkdownView(this.#part(".reasoning .markdown"));
  #answer = new MarkdownView(this.#part(".answer"));

  constructor(message, onRegenerate) {
    this.message = message;
    this.#part(".copy-reply").addEventListener("click", ({ target }) => copy(message.content, target));
    this.#part(".regenerate").addEventListener("click", onRegenerate);
  }

  update(isLast, isStreaming) {
    const { content, reasoning, error = "" } = this.message;
    this.#reasoning.show(reasoning);
    this.#answer.show(content);
    this.element.ariaBusy = String(isStreaming);
    this.#part(".reasoning").hidden = reasoning.trim() === "";
    this.#part(".copy-reply").hidden = isStreaming || content === "";
    this.#part(".regenerate").hidden = isStreaming || !isLast;
    setText(this.#part("summary"), isStreaming && content === "" ? "Thinking…" : "Reasoning");
    setText(this.#part(".failure"), error);
    setText(this.#part(".summary"), summaryOf(this.message, isStreaming));
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

/** The line under a reply, such as "Stopped · about 12 tokens · 34.5 tokens/s · the model". */
function summaryOf({ ending, speed, model }, isStreaming) {
  const parts = [];
  if (!isStreaming && ENDINGS.has(ending)) parts.push(ENDINGS.get(ending));
  if (speed) {
    const count = speed.tokens === 1 ? "1 token" : `${speed.tokens} tokens`;
    parts.push(speed.isExact ? count : `about ${count}`);
    parts.push(`${speed.perSecond.toFixed(1)} tokens/s`);
  }
  if (model) parts.push(model);
  return parts.join(" · ");
}

/** A new copy of the element in one of the page's templates. */
export function fromTemplate(selector) {
  return document.querySelector(selector).content.firstElementChild.cloneNode(true);
}

/** Leaves an unchanged text alone, so that it stays selected and a screen reader does not say it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Copies a text, and says for a moment on the button whether that worked. */
async function copy(text, button) {
  const isCopied = await writeClipboard(text);
  button.dataset.label ??= button.textContent;
  button.textContent = isCopied ? "Copied" : "Could not copy";
  setTimeout(() => setText(button, button.dataset.label), COPIED_MILLISECONDS);
}

async function writeClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    return copyByCommand(text);
  }
}

/** The older way, for a page served over plain HTTP, which has no `navigator.clipboard`. */
function copyByCommand(text) {
  const focused = document.activeElement;
  const field = document.createElement("textarea");
  field.className = "offscreen";
  field.readOnly = true;
  field.value = text;
  document.body.append(field);
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused.focus({ preventScroll: true });
  return isCopied;
}
