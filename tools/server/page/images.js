/** The images that will go with the next message: how they come in, and what is done to a file to make it fit a chat. */

import { imageId } from "./store.js";
import { fromTemplate } from "./transcript.js";

/** Every request has all the images of its chat, so a larger image is scaled down, and a longer file is encoded anew. */
const MOST_PIXELS = 2048 * 2048;
const MOST_FILE_BYTES = 2 * 2 ** 20;
const JPEG_QUALITY = 0.9;
/** What both the server and any browser can read. */
const SENDABLE_TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];

/** The row of thumbnails above the draft. It takes files from its button, from a paste, and from a drop anywhere. */
export class Tray {
  #list = document.querySelector("#attached");
  #button = document.querySelector("#attach");
  #chooser = document.querySelector("#chooser");
  #composer = document.querySelector("#composer");
  #draft = document.querySelector("#draft");
  #notify;
  #announce;
  /** Why no image can be attached now, or an empty text. */
  #refusal = "";
  /** The image of each thumbnail. */
  #images = new WeakMap();
  /** While files are being read, a promise of whether all of them could be. */
  #reading = null;

  constructor(notify, announce) {
    this.#notify = notify;
    this.#announce = announce;
    this.#button.addEventListener("click", () => (this.#refusal ? notify(this.#refusal) : this.#chooser.click()));
    this.#chooser.addEventListener("change", () => {
      this.#add([...this.#chooser.files]);
      // Otherwise choosing the same file again would be no change.
      this.#chooser.value = "";
    });
    document.addEventListener("paste", (event) => this.#paste(event));
    for (const type of ["dragover", "dragleave", "drop"]) document.addEventListener(type, (event) => this.#drag(event));
  }

  /** In their order, as `{ id, name, width, height, url }`. */
  get images() {
    return [...this.#list.children].map((thumbnail) => this.#images.get(thumbnail));
  }

  /** The button keeps its place in the keyboard's order, so that pressing it can give the reason. */
  setRefusal(reason) {
    this.#refusal = reason;
    this.#button.ariaDisabled = String(reason !== "");
    this.#button.title = reason || "Attach images. You can also paste or drop them.";
  }

  /** Waits for the files that are being read. Resolves to whether all of those are attached now. */
  async settle() {
    return (await this.#reading) ?? true;
  }

  clear() {
    this.#list.replaceChildren();
  }

  /** Takes back the images of a message that was not sent. They go before any that have been attached since. */
  restore(images) {
    this.#list.prepend(...images.map((image) => this.#thumbnail(image)));
  }

  /** Office programs put a picture of a copied text beside it. So text is always pasted, and then a refusal is not news. */
  #paste(event) {
    const files = [...event.clipboardData.files];
    if (files.length === 0 || document.querySelector("dialog[open]")) return;
    const hasText = event.clipboardData.types.includes("text/plain");
    if (!hasText) event.preventDefault();
    if (!hasText || !this.#refusal) this.#add(files);
  }

  #drag(event) {
    if (!event.dataTransfer.types.includes("Files")) return;
    // Even a refused file must not be left to the browser, which would open it in place of the page.
    event.preventDefault();
    this.#composer.classList.toggle("receiving", event.type === "dragover" && !this.#refusal);
    if (event.type === "drop") this.#add([...event.dataTransfer.files]);
  }

  async #add(files) {
    this.#notify(this.#refusal);
    if (this.#refusal) return;
    const reading = this.#read(files, this.#reading);
    this.#reading = reading;
    this.#composer.ariaBusy = "true";
    this.#draft.focus();
    await reading;
    if (this.#reading !== reading) return;
    this.#reading = null;
    this.#composer.ariaBusy = "false";
  }

  /** Reads one file at a time, after the `earlier` ones. That keeps their order, and a decoded photo is large. */
  async #read(files, earlier) {
    const hasEarlier = (await earlier) ?? true;
    const problems = [];
    for (const file of files) {
      try {
        this.#list.append(this.#thumbnail(await imageOf(file)));
        this.#announce(`“${file.name}” is attached.`);
      } catch {
        problems.push(`“${file.name}” is not attached: this browser cannot read it as an image. Try PNG or JPEG.`);
        this.#notify(problems.join("\n"));
      }
    }
    return hasEarlier && problems.length === 0;
  }

  #thumbnail(image) {
    const thumbnail = fromTemplate("#thumbnail");
    const [picture, removeButton] = thumbnail.children;
    picture.src = image.url;
    picture.alt = image.name;
    picture.title = `${image.name}, ${image.width} × ${image.height}`;
    removeButton.ariaLabel = `Remove ${image.name}`;
    removeButton.addEventListener("click", () => {
      thumbnail.remove();
      this.#draft.focus();
      this.#announce(`“${image.name}” is removed.`);
    });
    this.#images.set(thumbnail, image);
    return thumbnail;
  }
}

/** A file as the model will get it. One that is small, opaque and of a usual type keeps its bytes. */
async function imageOf(file) {
  const bitmap = await createImageBitmap(file);
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (bitmap.width * bitmap.height)));
  const width = Math.max(1, Math.floor(bitmap.width * scale));
  const height = Math.max(1, Math.floor(bitmap.height * scale));
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();

  const isSendable = scale === 1 && file.size <= MOST_FILE_BYTES && SENDABLE_TYPES.includes(file.type) && isOpaque(context);
  const blob = isSendable ? file : await encode(context, file.type);
  return { id: imageId(), name: file.name, width, height, url: await dataUrl(blob) };
}

function isOpaque(context) {
  const { data } = context.getImageData(0, 0, context.canvas.width, context.canvas.height);
  for (let alpha = 3; alpha < data.length; alpha += 4) {
    if (data[alpha] < 255) return false;
  }
  return true;
}

/** The canvas as a file. A screenshot or a drawing stays sharp as a PNG, if that is short enough. */
async function encode(context, originalType) {
  const { canvas } = context;
  // The server drops alpha, which would turn black ink on a clear ground into a black picture.
  context.globalCompositeOperation = "destination-over";
  context.fillStyle = "white";
  context.fillRect(0, 0, canvas.width, canvas.height);
  if (originalType !== "image/jpeg") {
    const png = await canvas.convertToBlob({ type: "image/png" });
    if (png.size <= MOST_FILE_BYTES) return png;
  }
  return canvas.convertToBlob({ type: "image/jpeg", quality: JPEG_QUALITY });
}

function dataUrl(blob) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(reader.error);
    reader.readAsDataURL(blob);
  });
}
