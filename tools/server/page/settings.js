/** What the user chooses for a request: the model, the system prompt, the sampling settings and the API key. */

/** Each setting is stored alone as plain text, so tabs that change different settings do not undo each other. */
const PREFIX = "hipc.setting.";
/** Servers under different path prefixes share an origin, and must not be sent each other's keys. */
const KEY_NAME = `hipc.key.${location.pathname}`;

/** The model picker and the settings dialog. */
export class Settings {
  #picker = document.querySelector("#model");
  #dialog = document.querySelector("#settings");
  #form = this.#dialog.querySelector("form");
  /** By a model's id. The server knows them only while the model is loaded, and they are remembered after that. */
  #capabilities = new Map();

  /** `onUnsaved` is called when the browser refuses to keep a change, and `onModel` when the user picks a model. */
  constructor(onUnsaved, onModel) {
    const save = (name, value) => {
      if (!remember("localStorage", PREFIX + name, value)) onUnsaved();
    };
    for (const control of this.#form.querySelectorAll("[name]")) {
      control.value = recall("localStorage", PREFIX + control.name);
      control.addEventListener("input", () => save(control.name, control.value));
    }
    this.#picker.addEventListener("change", () => save("model", this.#picker.value));
    this.#picker.addEventListener("change", onModel);
    document.querySelector("#show-settings").addEventListener("click", () => this.#dialog.showModal());
  }

  /** The chosen model's id, which is empty until the server has listed its models. */
  get model() {
    return this.#picker.value;
  }

  get systemPrompt() {
    return this.#form.elements.system.value;
  }

  /** The request's fields for the settings that are not empty. */
  get sampling() {
    const fields = {};
    for (const control of this.#form.querySelectorAll(".fields [name]")) {
      if (control.value === "") continue;
      fields[control.name] = control.type === "number" ? control.valueAsNumber : control.value;
    }
    return fields;
  }

  /** Whether a model has a capability, such as `vision`. It is undefined until the model has been seen loaded. */
  can(model, capability) {
    return this.#capabilities.get(model)?.includes(capability);
  }

  /** Fills the picker with the models that may be able to chat. The one that was chosen last stays chosen if it is there. */
  offerModels(cards) {
    for (const { id, capabilities } of cards) {
      if (capabilities) this.#capabilities.set(id, capabilities);
    }
    const ids = cards.map((card) => card.id).filter((id) => this.can(id, "completion") !== false);
    const chosen = this.model || recall("localStorage", `${PREFIX}model`);
    this.#picker.replaceChildren(...ids.map((id) => new Option(id, id, false, id === chosen)));
  }

  /** Returns whether every setting is in range. If one is not, the dialog opens at it. */
  check() {
    if (this.#form.checkValidity()) return true;
    this.#dialog.showModal();
    return this.#form.reportValidity();
  }
}

/** The API key, and the dialog that asks for it. The key is kept only as long as the tab. */
export class Keys {
  #dialog = document.querySelector("#key-dialog");
  #input = document.querySelector("#key");
  current = recall("sessionStorage", KEY_NAME);

  /** Resolves to whether the user has given a key. */
  async ask() {
    const reason = this.current ? "The server refused that key." : "It is the --api-key that the server was started with.";
    document.querySelector("#key-reason").textContent = `${reason} The key is kept until this tab closes.`;
    this.#input.value = "";
    this.#dialog.returnValue = "";
    this.#dialog.showModal();
    await new Promise((resolve) => this.#dialog.addEventListener("close", resolve, { once: true }));
    if (this.#dialog.returnValue !== "use") return false;
    this.current = this.#input.value.trim();
    remember("sessionStorage", KEY_NAME, this.current);
    return true;
  }
}

/** A stored text, or an empty one. The storage is given by name, because merely reaching it throws where it is forbidden. */
function recall(storageName, name) {
  try {
    return window[storageName].getItem(name) ?? "";
  } catch {
    return "";
  }
}

/** Returns whether the browser took the text. */
function remember(storageName, name, text) {
  try {
    window[storageName].setItem(name, text);
    return true;
  } catch {
    return false;
  }
}
