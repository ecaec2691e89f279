"""The chat page in Chromium, against a live server whose model always gives the same reply."""

import http.client
import http.server
import json
import re
import shutil
import threading
from pathlib import Path

import pytest
from live import MODEL, Server, until, user
from playwright.sync_api import expect, sync_playwright
from scripted import Family

THOUGHT = "They want *a plan*."
CODE = 'def greet():\n\tprint("<b>héllo</b> 猫")'
HOSTILE = '<img src="/fetched" onerror="document.title=1"><script>document.title=1</script> [run](javascript:document.title=1)'
STEPS = "".join(f"\n\nStep {number}." for number in range(1, 41))
ANSWER = f"""# A plan

Begin with **care**, 猫.

```python
{CODE}
```

{HOSTILE} ![a picture](http://chat.test/fetched.png)

| {"Wide" * 20} | Days |
|---|--:|
| Rome | 3 |{STEPS}

The end."""
SCRIPT = f"<think>{THOUGHT}</think>{ANSWER}"
# The prompt is the same for any chat, so the model's script always starts at the same position.
TEMPLATE = "{% if reasoning_effort == 'never' %}<think></think>{% endif %}<|start|>Reply:"
FAMILY = Family(TEMPLATE, special=["<|start|>", "<|end|>"], visible=["<think>", "</think>"], stops=["<|end|>"])
# A name for the loopback address that the browser does not count as secure.
PLAIN_HOST = "chat.test"
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PREFIX = "/under/a/prefix"
WAIT_SECONDS = 30

expect.set_options(timeout=1000 * WAIT_SECONDS)


class Proxy(http.server.ThreadingHTTPServer):
    """Puts the server under a path prefix, and can hold a reply partway or break it off."""

    request_queue_size = 32

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream = upstream.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/"
        # A reply is held once it has said this text.
        self.hold_at = None
        # If set, these bytes take the place of the rest of a held reply.
        self.ending = None

    def admits_more(self, said):
        """Waits while a reply is held. Returns false if it is to be broken off."""
        until(lambda: self.ending is not None or self.hold_at is None or self.hold_at not in said, "the reply's release")
        return self.ending is None


class Relay(http.server.BaseHTTPRequestHandler):
    """Passes one request through a `Proxy`."""

    def relay(self):
        if not self.path.startswith(PREFIX):
            self.send_error(404)
            return
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        connection = http.client.HTTPConnection(self.server.upstream)
        try:
            connection.request(self.command, self.path.removeprefix(PREFIX), body, dict(self.headers))
            self.pass_on(connection.getresponse())
        except ConnectionError:
            pass  # The page has stopped the reply.
        finally:
            connection.close()

    do_GET = do_POST = relay

    def pass_on(self, response):
        self.send_response(response.status)
        for name in ("Content-Type", "Content-Security-Policy"):
            self.send_header(name, response.getheader(name, ""))
        self.end_headers()
        said = ""
        for line in response:
            self.wfile.write(line)
            if line.startswith(b"data: {"):
                for choice in json.loads(line.removeprefix(b"data: "))["choices"]:
                    said += choice["delta"].get("reasoning_content") or choice["delta"].get("content") or ""
            if said and not self.server.admits_more(said):
                self.wfile.write(self.server.ending)
                return

    def log_message(self, *_):
        """Keeps the tests' output clean."""


class Tab:
    """The page in one tab, with the bodies of the chat requests that it has made."""

    def __init__(self, page):
        self.page = page
        self.requests = []
        self.draft = page.get_by_role("textbox", name="Message")
        self.questions = page.locator(".question")
        self.reply = page.locator(".reply").last
        self.answer = self.reply.locator(".answer")
        self.summary = self.reply.locator(".summary")
        self.titles = page.locator("#chats .open")
        self.notice = page.locator("#notice")
        self.storage_notice = page.locator("#storage-notice")
        page.on("request", self.record)
        page.on("dialog", lambda dialog: dialog.accept())

    def record(self, request):
        if request.method == "POST":
            self.requests.append(request.post_data_json)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.draft.fill(text)
        self.draft.press("Enter")

    def await_end(self):
        expect(self.reply).to_have_attribute("aria-busy", "false")

    def ask(self, text):
        self.send(text)
        self.await_end()

    def configure(self, settings):
        self.button("Settings").click()
        for label, value in settings.items():
            self.page.get_by_label(label).fill(value)
        self.button("Done").click()

    def records(self):
        return self.page.evaluate("Object.entries(localStorage).filter(([key]) => key.startsWith('hipc.chat.'))")

    def pasted(self):
        self.draft.fill("")
        self.draft.press("Control+V")
        return self.draft.input_value()

    def download(self):
        with self.page.expect_download() as download:
            self.button("Download chats").click()
        return json.loads(Path(download.value.path()).read_text())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = FAMILY.write(tmp_path_factory.mktemp("page") / "model", FAMILY.render([]), SCRIPT)
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    return folder


@pytest.fixture(scope="module")
def server(hipc, checkpoint):
    with Server(hipc, checkpoint, "--allow-host", PLAIN_HOST) as server:
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server.url) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        yield proxy
        proxy.ending = b""
        proxy.shutdown()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on PATH; to go without them, pass --ignore with this file"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def visit(browser, server):
    """Opens tabs that share their storage. A test fails if one throws, breaks the page's policy, or asks for an outside URL."""
    context = browser.new_context(viewport={"width": 1100, "height": 700})
    faults = []

    def open_tab(url=f"{server.url}/", before=""):
        page = context.new_page()
        own_url = re.compile(re.escape(url.split("#")[0]) + r"(page/[a-z.]+|v1/models|v1/chat/completions)?")
        page.on("request", lambda request: own_url.fullmatch(request.url) or faults.append(request.url))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.add_init_script(before)
        tab = Tab(page)
        page.goto(url)
        return tab

    yield open_tab
    context.close()
    assert faults == []


@pytest.fixture
def tab(visit):
    return visit()


# Replies.


def test_a_reply_has_markdown_folded_reasoning_and_a_speed(tab):
    tab.ask("Plan my trip.")
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    assert tab.requests == [{"model": MODEL, "messages": user("Plan my trip.")} | stream]
    expect(tab.answer.get_by_role("heading")).to_have_text("A plan")
    expect(tab.answer.get_by_role("cell")).to_have_text(["Rome", "3"])
    expect(tab.summary).to_have_text(re.compile(rf"^{len(FAMILY.encode(SCRIPT)) + 1} tokens · \d+\.\d tokens/s · {MODEL}$"))
    thought = tab.reply.get_by_text("They want a plan.")
    expect(thought).to_be_hidden()
    tab.reply.get_by_text("Reasoning").press("Enter")
    expect(thought).to_be_visible()


def test_hostile_text_stays_text(tab):
    tab.ask(HOSTILE)
    expect(tab.answer).to_contain_text(HOSTILE)
    expect(tab.questions).to_have_text([HOSTILE])
    expect(tab.page.locator(":is(#messages, #chats) :is(img, script, b)")).to_have_count(0)
    expect(tab.answer.get_by_role("link")).to_have_text(["a picture"])
    expect(tab.answer.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    expect(tab.page).to_have_title("hipc")


@pytest.mark.parametrize("host", ["127.0.0.1", PLAIN_HOST])
def test_code_and_replies_are_copied(visit, server, host):
    tab = visit(server.url.replace("127.0.0.1", host) + "/")
    assert tab.page.evaluate("isSecureContext") == (host != PLAIN_HOST)
    tab.ask("Hello")
    for name, selector, text in [("Copy code", ".copy-code", CODE), ("Copy", ".copy-reply", ANSWER)]:
        tab.button(name).press("Enter")
        expect(tab.reply.locator(selector)).to_have_attribute("data-label", name)
        expect(tab.reply.locator(selector)).to_be_focused()
        assert tab.pasted() == text


def test_streaming_keeps_the_selection_and_the_scroll_position(visit, proxy):
    tab = visit(proxy.url)
    transcript = tab.page.get_by_role("region", name="Messages")
    proxy.hold_at = "They want"
    tab.send("Hello")
    expect(tab.reply.locator("summary")).to_have_text("Thinking…")

    proxy.hold_at = "def gree"
    code = tab.answer.locator("pre code")
    expect(code).to_have_text("def gree")
    expect(tab.summary).to_contain_text(re.compile(r"about \d+ tokens · \d+\.\d tokens/s"))
    code.evaluate("({ firstChild }) => getSelection().setBaseAndExtent(firstChild, 0, firstChild, firstChild.length)")
    proxy.hold_at = "Step 2."
    expect(tab.answer).to_contain_text("Step 2.")
    assert tab.page.evaluate("getSelection().toString()") == "def gree"

    tab.draft.click()
    proxy.hold_at = "Step 30."
    expect(tab.answer.get_by_text("Step 30.")).to_be_in_viewport()
    transcript.evaluate("element => element.scrollTop = 100")
    proxy.hold_at = None
    tab.await_end()
    assert transcript.evaluate("element => element.scrollTop") == 100


def test_a_reply_is_stopped_and_regenerated(visit, proxy):
    tab = visit(proxy.url)
    proxy.hold_at = "Begin"
    tab.send("Hello")
    expect(tab.answer).to_contain_text("Begin")
    tab.send("Too early")
    for stop in (lambda: tab.page.keyboard.press("Escape"), tab.button("Stop").click):
        expect(tab.answer).to_contain_text("Begin")
        with tab.page.expect_event("requestfailed"):
            stop()
        expect(tab.summary).to_contain_text("Stopped")
        expect(tab.answer).to_contain_text("Begin")
        tab.button("Regenerate").click()
    proxy.hold_at = None
    tab.await_end()
    expect(tab.page.locator(".answer")).to_contain_text(["The end."])
    expect(tab.draft).to_have_value("Too early")
    assert [request["messages"] for request in tab.requests] == [user("Hello")] * 3


@pytest.mark.parametrize(
    ("ending", "message"),
    [(b'\ndata: {"error": {"message": "<b>it broke</b>"}}\n\n', "<b>it broke</b>"), (b"", "closed before the reply was complete")],
)
def test_a_broken_stream_keeps_its_text(visit, proxy, ending, message):
    tab = visit(proxy.url)
    proxy.hold_at = "Begin"
    tab.send("Hello")
    expect(tab.answer).to_contain_text("Begin")
    proxy.ending = ending
    expect(tab.reply.get_by_role("alert")).to_contain_text(message)
    expect(tab.answer).to_contain_text("Begin")


def test_a_failed_request_loses_no_message(tab):
    tab.ask("First")
    tab.page.route("**/completions", lambda route: route.fulfill(status=502, body="<h1>Bad gateway</h1>"))
    tab.send("Second")
    expect(tab.notice).to_contain_text("502")
    expect(tab.draft).to_have_value("Second")
    tab.page.route("**/completions", lambda route: route.abort())
    tab.button("Regenerate").click()
    expect(tab.notice).to_contain_text("cannot be reached")
    tab.page.route("**/completions", lambda route: None)
    tab.button("Regenerate").click()
    tab.button("Stop").click()
    expect(tab.questions).to_have_text(["First"])
    expect(tab.answer).to_contain_text("The end.")


# Settings.


def test_settings_are_sent_and_kept(tab):
    fields = {
        "Temperature": ("temperature", 0),
        "Top-p": ("top_p", 0.9),
        "Top-k": ("top_k", 40),
        "Min-p": ("min_p", 0.05),
        "Presence penalty": ("presence_penalty", -0.1),
        "Frequency penalty": ("frequency_penalty", 0.01),
        "Repetition penalty": ("repetition_penalty", 1.01),
        "Seed": ("seed", 7),
        "Token limit": ("max_completion_tokens", len(THOUGHT) + 2 + len("# A plan")),
    }
    tab.configure({"System prompt": "Be brief."} | {label: str(value) for label, (_, value) in fields.items()})
    tab.button("Settings").click()
    tab.page.get_by_label("Reasoning effort").select_option("low")
    tab.page.reload()
    tab.ask("First")
    expect(tab.summary).to_contain_text("Reached the token limit")
    assert (dict(fields.values()) | {"reasoning_effort": "low"}).items() <= tab.requests[0].items()

    tab.configure({"Seed": ""})
    tab.ask("Second")
    reply = {"role": "assistant", "content": "# A plan", "reasoning_content": THOUGHT}
    assert tab.requests[1]["messages"] == [{"role": "system", "content": "Be brief."}, *user("First"), reply, *user("Second")]
    assert "seed" not in tab.requests[1]


def test_a_setting_out_of_range_is_not_sent(tab):
    tab.configure({"Temperature": "9"})
    tab.page.keyboard.press("Escape")
    tab.send("Hello")
    expect(tab.page.get_by_label("Temperature")).to_be_focused()
    assert tab.requests == []


def test_the_chosen_model_is_kept_and_asked(tab):
    tab.page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": MODEL}, {"id": "absent"}]}))
    tab.page.reload()
    tab.page.get_by_role("combobox", name="Model").select_option("absent")
    tab.page.reload()
    tab.send("Hello")
    expect(tab.notice).to_contain_text("`absent`")
    expect(tab.titles).to_have_count(0)


def test_the_key_is_asked_for(visit, serve, checkpoint):
    tab = visit(serve(checkpoint, "--api-key", "sk-tested").url + "/")
    key = tab.page.get_by_label("API key")
    tab.button("Cancel").click()
    expect(tab.notice).to_contain_text("API key")
    tab.send("Hello")
    key.fill("wrong")
    key.press("Enter")
    expect(tab.page.get_by_role("dialog")).to_contain_text("refused that key")
    key.fill("sk-tested")
    key.press("Enter")
    tab.await_end()
    tab.page.reload()
    tab.ask("Again")
    expect(tab.questions).to_have_text(["Hello", "Again"])
    assert "sk-tested" not in tab.page.evaluate("JSON.stringify(localStorage)")


# The keyboard and the layout.


def test_the_keyboard_is_enough(tab):
    keyboard = tab.page.keyboard
    expect(tab.draft).to_be_focused()
    keyboard.press("Enter")
    keyboard.type("One")
    keyboard.press("Shift+Enter")
    keyboard.type("two")
    tab.draft.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(tab.draft).to_have_value("One\ntwo")
    keyboard.press("Enter")
    tab.await_end()
    assert [request["messages"] for request in tab.requests] == [user("One\ntwo")]

    reached = []
    while "New chat" not in reached:
        assert len(reached) < 30, reached
        keyboard.press("Shift+Tab")
        focused = tab.page.locator(":focus")
        expect(focused).to_have_css("outline-style", "solid")
        reached.append(focused.evaluate("element => element.ariaLabel ?? element.textContent"))
    assert set(reached) >= {"Regenerate", "Copy", "Copy code", "Reasoning", "Messages", "Settings", "Model", "One two", "Delete One two"}
    keyboard.press("Enter")
    expect(tab.questions).to_have_count(0)
    expect(tab.draft).to_be_focused()


def test_the_page_fits_a_phone_in_both_colour_schemes(tab):
    tab.page.set_viewport_size({"width": 360, "height": 640})
    tab.ask("Long" * 50)
    overflows = "elements => elements.filter(element => element.scrollWidth > element.clientWidth).length"
    assert tab.page.locator("html, #transcript").evaluate_all(overflows) == 0
    for name in ("Chats", "Settings", "Send"):
        expect(tab.button(name)).to_be_in_viewport(ratio=1)
    tab.button("Chats").click()
    tab.button("New chat").click()
    expect(tab.button("New chat")).to_be_hidden()
    for scheme, background in [("light", "rgb(255, 255, 255)"), ("dark", "rgb(22, 25, 27)")]:
        tab.page.emulate_media(color_scheme=scheme)
        expect(tab.page.locator("body")).to_have_css("background-color", background)


# Stored chats.


def test_chats_are_kept_listed_and_deleted(tab):
    tab.ask("First")
    tab.button("New chat").click()
    tab.ask("Second")
    tab.page.reload()
    expect(tab.titles).to_have_text(["Second", "First"])
    expect(tab.questions).to_have_text(["Second"])
    tab.button("First").click()
    expect(tab.questions).to_have_text(["First"])
    expect(tab.answer).to_contain_text("The end.")
    tab.button("Delete First").click()
    expect(tab.questions).to_have_count(0)
    [(_, record)] = tab.records()
    assert {"version": 1, "title": "Second"}.items() <= json.loads(record).items()


def test_a_reply_survives_another_chat_and_a_reload(visit, proxy):
    tab = visit(proxy.url)
    proxy.hold_at = "Begin"
    tab.send("Hello")
    expect(tab.answer).to_contain_text("Begin")
    tab.button("New chat").click()
    proxy.hold_at = "Step 2."
    tab.button("Hello").click()
    expect(tab.answer).to_contain_text("Step 2.")
    tab.page.reload()
    expect(tab.answer).to_contain_text("Step 2.")


def test_two_tabs_keep_each_others_messages(visit, proxy):
    first = visit(proxy.url)
    first.ask("Shared")
    second = visit(first.page.url)
    first.ask("Followed")
    expect(second.questions).to_have_text(["Shared", "Followed"])

    proxy.hold_at = "Begin"
    first.send("Left")
    second.send("Right")
    first.page.keyboard.press("Escape")
    expect(second.titles).to_have_count(2)
    proxy.hold_at = None
    expect(second.notice).to_contain_text("kept as a copy")
    expect(first.titles).to_have_text(["Copy of Shared", "Shared"])
    assert sorted(json.loads(record)["messages"][4]["content"] for _, record in first.records()) == ["Left", "Right"]


def test_unreadable_records_are_left_alone(tab):
    misshapen = json.dumps({"version": 1, "id": "c", "title": "", "updated": 0, "messages": [None]})
    records = [["hipc.chat.a", '{"version": 1, "id'], ["hipc.chat.b", '{"version": 2}'], ["hipc.chat.c", misshapen]]
    tab.page.evaluate("records => records.forEach(record => localStorage.setItem(...record))", records)
    tab.page.reload()
    expect(tab.storage_notice).to_contain_text("damaged")
    expect(tab.storage_notice).to_contain_text("later version")
    tab.ask("Hello")
    assert dict(records).items() < dict(tab.records()).items()
    assert sorted(tab.download()["unreadable"]) == sorted(dict(records).values())


def test_full_storage_loses_nothing(tab):
    tab.ask("Old")
    tab.ask("Older than the rest")
    tab.ask("and long")
    tab.button("New chat").click()
    tab.ask("Kept")
    records = dict(tab.records())
    tab.page.evaluate("""() => {
        for (let size = 2 ** 23; size >= 1; size /= 2) {
            try { localStorage.setItem(`filler ${size}`, "x".repeat(size)); } catch {}
        }
    }""")
    tab.ask("Refused")
    expect(tab.storage_notice).to_contain_text("full")
    assert dict(tab.records()) == records
    assert tab.download()["chats"][0]["messages"][2]["content"] == "Refused"
    tab.button("Delete Old").click()
    expect(tab.storage_notice).to_be_empty()
    tab.page.reload()
    expect(tab.questions).to_have_text(["Kept", "Refused"])


def test_chats_work_without_storage(visit):
    forbid = """for (const name of ["localStorage", "sessionStorage"]) {
        Object.defineProperty(window, name, { get() { throw new DOMException("denied", "SecurityError"); } });
    }"""
    tab = visit(before=forbid)
    expect(tab.storage_notice).to_contain_text("does not let the page store chats")
    tab.configure({"Seed": "7"})
    expect(tab.notice).to_contain_text("cannot store the settings")
    tab.ask("Hello")
    tab.button("New chat").click()
    tab.button("Hello").click()
    expect(tab.answer).to_contain_text("The end.")


# Markdown, through the page's own module.

MARKDOWN = {
    "one\ntwo\n\nthree": "<p>one\ntwo</p><p>three</p>",
    "## Title ##\n#tag\n***": "<h2>Title</h2><p>#tag</p><hr>",
    "*a* __b__ ***c*** ~~d~~": "<p><em>a</em> <strong>b</strong> <em><strong>c</strong></em> <del>d</del></p>",
    "*a**b**c* **d *e***": "<p><em>a<strong>b</strong>c</em> <strong>d <em>e</em></strong></p>",
    r"snake_case_name, 2 * 3 * 4, \*a\*, **open": "<p>snake_case_name, 2 * 3 * 4, *a*, **open</p>",
    "`*a*` `` b`c `` `open": "<p><code>*a*</code> <code>b`c</code> `open</p>",
    "3. a\n  - b\n    - c\n\n4. d\n\ne": '<ol start="3"><li><p>a</p><ul><li><p>b</p><ul><li><p>c</p></li></ul></li></ul></li>'
    "<li><p>d</p></li></ol><p>e</p>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "a | b\n:-:|-\n`c\\|d` | e": "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td><code>c|d</code></td><td>e</td></tr></tbody></table></div>",
    "- a\n  ````\n  ```\n  \tb\n  ````": "<ul><li><p>a</p><figure><pre><code>```\n\tb</code></pre></figure></li></ul>",
    "[*a*](https://chat.test/b_(c))": '<p><a href="https://chat.test/b_(c)"><em>a</em></a></p>',
    "[![a](http://chat.test/b)](mailto:c@chat.test)": '<p><a href="mailto:c@chat.test">a</a></p>',
    "(see http://chat.test/a).": '<p>(see <a href="http://chat.test/a">http://chat.test/a</a>).</p>',
    "[a](JavaScript:b) [c](data:text/html,d) [e](/f)": "<p>[a](JavaScript:b) [c](data:text/html,d) [e](/f)</p>",
    "<i>a</i> &amp;": "<p>&lt;i&gt;a&lt;/i&gt; &amp;amp;</p>",
    "~~~sh\n# open\n\n*fence*": "<figure><pre><code># open\n\n*fence*</code></pre></figure>",
}


def with_markdown(tab, body, texts):
    """Runs JavaScript in which `show(...texts)` gives an element that has shown each of the texts in turn."""
    script = """async (texts) => {
        const { MarkdownView } = await import("./page/markdown.js");
        const show = (...versions) => {
            const root = document.createElement("div");
            const view = new MarkdownView(root);
            for (const version of versions) view.show(version);
            return root;
        };"""
    return tab.page.evaluate(script + body + "}", texts)


def test_markdown_gives_these_elements(tab):
    rendered = with_markdown(tab, "return texts.map(text => show(text).innerHTML);", list(MARKDOWN))
    decoration = re.compile(r' (class|tabindex|dir|title|target|rel)="[^"]*"|<figcaption>.*?</figcaption>')
    assert {text: decoration.sub("", html) for text, html in zip(MARKDOWN, rendered, strict=True)} == MARKDOWN


def test_markdown_is_the_same_streamed_and_whole(tab):
    body = """return texts.filter(text => {
        const prefixes = Array.from({ length: text.length }, (_, at) => text.slice(0, at + 1));
        return !show(...prefixes).isEqualNode(show(text));
    });"""
    pairs = [first + gap + second for first in MARKDOWN for second in MARKDOWN for gap in ("\n", "\n\n")]
    assert with_markdown(tab, body, [ANSWER, *pairs]) == []


def test_pathological_markdown_is_shown(tab):
    """At this length, a reader that recurses without limit overflows its stack."""
    units = ["> ", "- ", "*a ", "*a _b ", "[", "[a](", "`a``", "|", " ", "#", "http://a.", "<http:", "\\"]
    texts = [f"{unit * (100_000 // len(unit))} end" for unit in units]
    texts.append("*a " * 20_000 + "b* " * 20_000 + "end")
    assert all(with_markdown(tab, "return texts.map(text => show(text).textContent.endsWith('end'));", texts))
