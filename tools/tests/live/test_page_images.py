"""Images on the chat page in Chromium, against a live server whose tiny model sees."""

import base64
import json

import pytest
import test_page
from live import FIXTURES, MODEL, Server, until, user
from pictures import RGBA, SMALL, TALL, TOWERS, WIDE, data_url, encoded, image_part, noise, png, text_part
from playwright.sync_api import expect
from trip import CHATML, GREETING_TURN

browser, visit = test_page.browser, test_page.visit

SHORT_REPLIES = "localStorage.setItem('hipc.setting.max_completion_tokens', 2);"
REFUSE_IMAGES = """
    window.isFull = true;
    const put = IDBObjectStore.prototype.put;
    IDBObjectStore.prototype.put = function (...words) { return isFull ? this.transaction.abort() : put.apply(this, words); };"""
FORBID_DATABASE = "Object.defineProperty(window, 'indexedDB', { get() { throw new DOMException('denied', 'SecurityError'); } });"
# A JPEG of noise as a phone writes it: it lies on its side, and its Exif data says to turn it.
PHOTO = """async () => {
    const context = new OffscreenCanvas(4000, 3000).getContext("2d");
    const tile = new ImageData(128, 128);
    crypto.getRandomValues(tile.data);
    context.fillStyle = context.createPattern(await createImageBitmap(tile), "repeat");
    context.fillRect(0, 0, 4000, 3000);
    const jpeg = await context.canvas.convertToBlob({ type: "image/jpeg" });
    const exif = "FFE1 0022 457869660000 4D4D002A00000008 0001 0112 0003 00000001 00060000 00000000";
    const bytes = Uint8Array.from(exif.match(/\\w\\w/g), (pair) => parseInt(pair, 16));
    const files = new DataTransfer();
    files.items.add(new File([jpeg.slice(0, 2), bytes, jpeg.slice(2)], "photo.jpg", { type: "image/jpeg" }));
    return files;
}"""


class Pictures:
    """What a tab shows and stores of images."""

    def __init__(self, tab):
        self.tab, self.page = tab, tab.page
        self.button = tab.button("Attach images")
        self.attached = self.page.get_by_role("list", name="Images to send").get_by_role("img")
        self.shown = tab.questions.get_by_role("img")

    def choose(self, *files):
        with self.page.expect_file_chooser() as chooser:
            self.button.press("Enter")
        chooser.value.set_files(files)

    def transfer(self, path):
        make = """([name, base64]) => {
            const files = new DataTransfer();
            files.items.add(new File([Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0))], name, { type: "image/png" }));
            return files;
        }"""
        return self.page.evaluate_handle(make, [path.name, encoded(path.read_bytes())])

    def drop(self, transfer):
        """Returns whether the page has kept the drop from the browser."""
        fire = """(dataTransfer) => ["dragover", "drop"].every((type) =>
            !document.querySelector("#transcript").dispatchEvent(new DragEvent(type, { dataTransfer, bubbles: true, cancelable: true })))"""
        return self.page.evaluate(fire, transfer)

    def paste(self, path):
        self.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        self.page.evaluate("({ files }) => navigator.clipboard.write([new ClipboardItem({ 'image/png': files[0] })])", self.transfer(path))
        self.tab.draft.press("Control+V")

    def ask(self, text, *files):
        if files:
            self.choose(*files)
        replies = self.page.locator('.reply[aria-busy="false"]')
        count = replies.count()
        self.tab.send(text)
        expect(replies).to_have_count(count + 1)

    def in_database(self, work):
        script = """() => new Promise((resolve) => {
            indexedDB.open("hipc").onsuccess = ({ target }) => {
                const table = target.result.transaction("images", "readwrite").objectStore("images");
                const request = WORK;
                table.transaction.oncomplete = () => resolve(request.result);
            };
        })"""
        return self.page.evaluate(script.replace("WORK", work))

    def await_stored(self, *paths):
        wanted = sorted(data_url(path.read_bytes()) for path in paths)
        until(lambda: sorted(self.in_database("table.getAll()")) == wanted, "the stored images", seconds=test_page.WAIT_SECONDS)


def expect_images(locator, *paths):
    """Each has its file's name and bytes, and the browser can draw it."""
    expect(locator).to_have_count(len(paths))
    for image, path in zip(locator.all(), paths, strict=True):
        expect(image).to_have_attribute("src", data_url(path.read_bytes()))
        expect(image).to_have_accessible_name(path.name)
        image.evaluate("image => image.decode()")


def question(text, *paths):
    return {"role": "user", "content": [*(image_part(data_url(path.read_bytes())) for path in paths), text_part(text)]}


def upload(name, file):
    return {"name": name, "mimeType": "image/png", "buffer": file}


@pytest.fixture(scope="module")
def server(hipc):
    with Server(hipc, TOWERS / "smolvlm", "--threads", 1) as server:
        yield server


@pytest.fixture
def tab(visit):
    return visit(before=SHORT_REPLIES)


@pytest.fixture
def pictures(tab):
    return Pictures(tab)


# Attaching and sending.


def test_images_go_before_the_text_and_again_in_every_later_request(tab, pictures, server):
    pictures.choose(WIDE, SMALL, TALL)
    expect_images(pictures.attached, WIDE, SMALL, TALL)
    tab.button("Remove small.png").press("Enter")
    expect(tab.draft).to_be_focused()
    towers_before = server.metrics()["pictures_total"]
    pictures.ask("What are these?")
    assert server.metrics()["pictures_total"] > towers_before
    expect_images(pictures.attached)
    expect_images(pictures.shown, WIDE, TALL)

    tab.page.reload()
    expect_images(pictures.shown, WIDE, TALL)
    pictures.ask("And now?")
    with tab.page.expect_response("**/completions"):
        tab.button("Regenerate").click()
    first = question("What are these?", WIDE, TALL)
    assert [request["messages"][::2] for request in tab.requests] == [[first], [first, *user("And now?")], [first, *user("And now?")]]


def test_images_are_dropped_and_pasted_and_need_no_text(tab, pictures):
    assert pictures.drop(pictures.transfer(TALL))
    pictures.paste(SMALL)
    expect(pictures.attached).to_have_count(2)
    expect(pictures.attached.last).to_have_js_property("naturalWidth", 27)
    pictures.ask("")
    assert [part["type"] for part in tab.requests[0]["messages"][0]["content"]] == ["image_url", "image_url"]
    expect(tab.titles).to_have_text(["tall.png"])


def test_a_file_that_is_no_image_is_named_and_the_others_are_kept(tab, pictures):
    pictures.choose(upload("<b>notes</b>.png", b"Buy milk."), upload(SMALL.name, SMALL.read_bytes()))
    expect_images(pictures.attached, SMALL)
    expect(tab.notice).to_contain_text("“<b>notes</b>.png” is not attached")


def test_a_clear_ground_becomes_white(pictures):
    pictures.choose(upload("ink.png", png(2, 1, [bytes([0, 0, 0, 255, 0, 0, 0, 0])], RGBA)))
    read = """async (image) => {
        await image.decode();
        const context = new OffscreenCanvas(2, 1).getContext("2d");
        context.drawImage(image, 0, 0);
        return [...context.getImageData(0, 0, 2, 1).data];
    }"""
    assert pictures.attached.evaluate(read) == [0, 0, 0, 255, 255, 255, 255, 255]


def test_a_message_that_fails_comes_back_with_its_images(tab, pictures):
    tab.page.route("**/completions", lambda route: route.fulfill(status=502), times=1)
    pictures.choose(WIDE)
    tab.send("Frist")
    expect(tab.notice).to_contain_text("502")
    expect(tab.draft).to_have_value("Frist")
    expect_images(pictures.attached, WIDE)
    pictures.await_stored()
    pictures.ask("First")
    assert tab.requests[1]["messages"] == [question("First", WIDE)]
    pictures.await_stored(WIDE)


def test_a_request_past_the_limit_is_not_sent(tab, pictures):
    """The chat is made to name one image many times, which is quicker than attaching as many."""
    file = noise(800, 800)
    pictures.ask("One", upload("noise.png", file))
    [(key, text)] = tab.records()
    record = json.loads(text)
    record["messages"][0]["images"] *= 1 + (64 << 20) // len(encoded(file))
    tab.page.evaluate("record => localStorage.setItem(...record)", [key, json.dumps(record)])
    tab.page.reload()
    tab.send("Two")
    expect(tab.notice).to_contain_text("64 MiB")
    expect(tab.draft).to_have_value("Two")
    assert len(tab.requests) == 1


def test_images_fit_a_phone(tab, pictures):
    tab.page.set_viewport_size({"width": 360, "height": 640})
    pictures.ask("Wide", upload("strip.png", noise(900, 60)))
    pictures.choose(*[SMALL] * 8)
    expect(pictures.attached).to_have_count(8)
    overflows = "elements => elements.filter(element => element.scrollWidth > element.clientWidth).length"
    assert tab.page.locator("html, #transcript, #composer").evaluate_all(overflows) == 0
    for name in ("Attach images", "Send"):
        expect(tab.button(name)).to_be_in_viewport(ratio=1)


# Models.


def test_only_a_model_that_may_see_is_offered_images(visit, serve, tmp_path):
    blind = CHATML.write(tmp_path / "blind", *GREETING_TURN)
    others = ["--model", f"blind={blind}", "--model", f"encoder={FIXTURES / 'encoders/bert'}"]
    tab = visit(serve(TOWERS / "smolvlm", "--threads", 1, *others).url + "/", before=SHORT_REPLIES)
    pictures = Pictures(tab)
    picker = tab.page.get_by_role("combobox", name="Model")
    expect(picker.get_by_role("option")).to_have_text([MODEL, "blind", "encoder"])
    picker.select_option("encoder")
    tab.send("Hello")
    expect(tab.notice).to_contain_text("generates no text")
    expect(picker.get_by_role("option")).to_have_text([MODEL, "blind"])

    picker.select_option("blind")
    expect(pictures.button).to_be_enabled()
    pictures.ask("Hello")
    expect(pictures.button).to_be_disabled()
    expect(pictures.button).to_have_accessible_description("blind takes no images. To attach one, choose a model that can see.")
    for attach in (lambda: pictures.button.press("Enter"), lambda: pictures.paste(SMALL), lambda: pictures.drop(pictures.transfer(SMALL))):
        tab.button("New chat").click()
        attach()
        expect(tab.notice).to_contain_text("blind takes no images")
    expect_images(pictures.attached)

    picker.select_option(MODEL)
    pictures.ask("Look", WIDE)
    picker.select_option("blind")
    requests = len(tab.requests)
    tab.send("Look again")
    expect(tab.notice).to_contain_text("Choose another model")
    expect(tab.draft).to_have_value("Look again")
    assert len(tab.requests) == requests


def test_a_server_of_encoders_says_that_it_cannot_chat(visit, serve):
    tab = visit(serve(FIXTURES / "encoders/bert", "--threads", 1).url + "/")
    expect(tab.notice).to_contain_text("no model that can chat")
    expect(tab.page.get_by_role("combobox", name="Model").get_by_role("option")).to_have_count(0)


# Storage.


def test_a_photo_is_turned_and_shrunk_and_leaves_older_chats_as_they_are(tab, pictures):
    messages = [*user("Old"), {"role": "assistant", "content": "Kept.", "reasoning": "", "ending": "stop"}]
    old = ["hipc.chat.old", json.dumps({"version": 1, "id": "old", "title": "Old", "updated": 1, "messages": messages})]
    tab.page.evaluate("record => localStorage.setItem(...record)", old)
    tab.page.reload()
    photo = tab.page.evaluate_handle(PHOTO)
    assert photo.evaluate("({ files }) => files[0].size") > 5 << 20
    pictures.drop(photo)
    # This does not wait for the thumbnail, as the page must.
    pictures.ask("My photo")
    head, _, body = tab.requests[0]["messages"][0]["content"][0]["image_url"]["url"].partition(",")
    assert head == "data:image/jpeg;base64" and len(base64.b64decode(body)) < 4 << 20
    expect(tab.storage_notice).to_be_empty()
    assert old in tab.records() and all(len(record) < 1000 for _, record in tab.records())

    tab.page.reload()
    expect(pictures.shown).to_have_js_property("naturalWidth", 1773)
    expect(pictures.shown).to_have_js_property("naturalHeight", 2364)
    tab.button("Old").click()
    expect(tab.questions).to_have_text(["Old"])
    expect(tab.answer).to_have_text("Kept.")


def test_an_image_is_deleted_with_the_last_chat_that_has_it(tab, pictures):
    pictures.ask("Other", TALL)
    tab.button("New chat").click()
    pictures.ask("First", WIDE)
    [first] = [record for _, text in tab.records() if (record := json.loads(text))["title"] == "First"]
    tab.page.evaluate("text => localStorage.setItem('hipc.chat.copy', text)", json.dumps(first | {"id": "copy", "title": "Copy"}))
    tab.page.reload()
    tab.button("Delete First").click()
    tab.button("Delete Other").click()
    pictures.await_stored(WIDE)
    assert tab.download()["images"] == {first["messages"][0]["images"][0]["id"]: data_url(WIDE.read_bytes())}
    tab.button("Delete Copy").click()
    pictures.await_stored()


def test_an_old_image_that_no_record_names_is_deleted(tab, pictures):
    pictures.ask("Kept", WIDE)
    for key, path in [("'1-orphan'", TALL), ("'1-named'", SMALL), ("`${Date.now()}-new`", SMALL)]:
        pictures.in_database(f"table.put('{data_url(path.read_bytes())}', {key})")
    tab.page.evaluate("localStorage.setItem('hipc.chat.damaged', '{ \"id\": \"1-named\"')")
    tab.page.reload()
    pictures.await_stored(WIDE, SMALL, SMALL)


def test_an_image_that_is_refused_is_named_and_stored_once_there_is_room(visit):
    tab = visit(before=SHORT_REPLIES + REFUSE_IMAGES)
    pictures = Pictures(tab)
    pictures.ask("Old")
    tab.button("New chat").click()
    pictures.ask("Look", WIDE)
    expect(tab.storage_notice).to_contain_text("only in this tab: “wide.png”")
    assert not tab.page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
    assert list(tab.download()["images"].values()) == [data_url(WIDE.read_bytes())]
    tab.page.evaluate("isFull = false")
    tab.button("Delete Old").click()
    expect(tab.storage_notice).to_be_empty()
    pictures.await_stored(WIDE)


def test_an_image_that_is_lost_is_said_to_be_and_the_chat_goes_on(visit):
    tab = visit(before=SHORT_REPLIES + FORBID_DATABASE)
    pictures = Pictures(tab)
    pictures.ask("Look", WIDE)
    expect(tab.storage_notice).to_contain_text("wide.png")
    pictures.ask("Again")
    tab.page.reload()
    expect(tab.questions.first).to_contain_text("The image “wide.png” is not in this browser's storage.")
    pictures.ask("Without it")
    expect(tab.notice).to_contain_text("Not all the images")
    assert [request["messages"][0] for request in tab.requests] == [question("Look", WIDE), question("Look", WIDE), *user("Look")]
