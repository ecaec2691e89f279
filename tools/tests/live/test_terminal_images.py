"""Images in the chat of `hipc run`, through a pseudo-terminal."""

import json
import re
import shutil

import pytest
import test_terminal
from live import user
from pictures import SMALL, TALL, TOWERS, WIDE, encoded, golden_chats
from test_terminal import saved_chat
from trip import assistant

chat, models = test_terminal.chat, test_terminal.models

SEER = TOWERS / "smolvlm"
GOLDEN = golden_chats(SEER.name)
OPTIONS = ["--temp", 0, "-n", 8, "--verbose"]


def text_of(turn):
    return turn["content"][-1]["text"]


def shown(text, *paths):
    """A user's message as `/save` writes it."""
    return {"role": "user", "content": text, "images": [encoded(path.read_bytes()) for path in paths]}


def golden_reply(name):
    """Its tokens are all printable ASCII, which a byte-level vocabulary spells as it is."""
    vocabulary = json.loads((SEER / "tokenizer.json").read_text())["model"]["vocab"]
    spellings = {token: text for text, token in vocabulary.items()}
    return assistant("".join(spellings[token] for token in GOLDEN[name]["reply"]))


@pytest.fixture
def terminal(chat):
    return chat(SEER, *OPTIONS)


def test_an_image_goes_with_the_next_message_only(terminal, tmp_path):
    shutil.copy(WIDE, tmp_path / "my photo.png")
    assert "/image" in terminal.enter("/help")
    assert "next message" in terminal.enter("/image '~/my photo.png'")
    text = text_of(GOLDEN["one image"]["messages"][0])
    assert terminal.prompt_tokens(text) == GOLDEN["one image"]["prompt_tokens"]
    terminal.enter("and?")
    assert terminal.messages()[:3] == [shown(text, WIDE), golden_reply("one image"), *user("and?")]


def test_the_flags_image_goes_before_those_of_the_command(chat):
    terminal = chat(SEER, *OPTIONS, "--image", TALL)
    assert "2 image" in terminal.enter(f"/image {SMALL}")
    text = text_of(GOLDEN["two images"]["messages"][0])
    terminal.enter(text)
    assert terminal.messages() == [shown(text, TALL, SMALL), golden_reply("two images")]


def test_a_saved_chat_has_its_images_and_goes_on_without_their_files(chat, terminal, tmp_path):
    question, answer, follow_up = map(text_of, GOLDEN["a later turn"]["messages"])
    copy = tmp_path / "gone.png"
    shutil.copy(SMALL, copy)
    terminal.enter("/image gone.png")
    terminal.enter(question)
    copy.unlink()
    terminal.enter("/save chat.json")
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert saved["version"] == 2 and saved["messages"][0] == shown(question, SMALL)

    # The golden has an answer of its own.
    saved["messages"][1] = assistant(answer)
    (tmp_path / "chat.json").write_text(json.dumps(saved))
    second = chat(SEER, *OPTIONS)
    assert "2 messages" in second.enter("/load chat.json")
    second.enter(f"/image {WIDE}")
    second.enter(follow_up)
    assert second.messages() == [*saved["messages"], shown(follow_up, WIDE), golden_reply("a later turn")]


def test_clear_drops_the_images_and_a_chat_without_any_is_saved_as_before(terminal, tmp_path):
    for keys in (f"/image {WIDE}", "one", f"/image {TALL}", "/clear", "two", "/save chat.json"):
        terminal.enter(keys)
    saved = json.loads((tmp_path / "chat.json").read_text())
    assert saved == saved_chat([*user("two"), saved["messages"][1]])


def test_a_bad_image_is_named_and_the_good_one_stays(terminal, tmp_path):
    (tmp_path / "notes.png").write_text("Buy milk, and then some bread.")
    (tmp_path / "cut.png").write_bytes(WIDE.read_bytes()[:1000])
    (tmp_path / "folder").mkdir()
    causes = {
        "": "name of a file",
        "-": "needs a file",
        "absent.png": "absent.png: absent",
        "folder": "folder: ",
        "notes.png": "notes.png: .*not a PNG",
        "cut.png": "cut.png: .*cut short",
    }
    terminal.enter(f"/image {SMALL}")
    for name, cause in causes.items():
        assert re.match(f"error: .*{cause}", terminal.enter(f"/image {name}"))
    terminal.enter("what?")
    assert terminal.messages()[0] == shown("what?", SMALL)


def test_a_saved_chat_with_a_bad_image_changes_nothing(terminal, tmp_path):
    good = shown("what?", SMALL)
    causes = [
        (good | {"images": ["not*base64"]}, r"messages\[0\]\.images"),
        (good | {"images": [encoded(b"Buy milk, and then some bread.")]}, "not a PNG"),
        (good | {"role": "assistant"}, "only a user's message"),
    ]
    terminal.enter("kept")
    for message, cause in causes:
        (tmp_path / "chat.json").write_text(json.dumps(saved_chat([message]) | {"version": 2}))
        assert re.match(f"error: chat.json: .*{cause}", terminal.enter("/load chat.json"))
    assert terminal.questions() == ["kept"]


def test_a_model_that_cannot_see_says_so_and_chats_on(chat, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(saved_chat([shown("what?", SMALL)]) | {"version": 2}))
    terminal = chat()
    for command in (f"/image {SMALL}", "/load chat.json"):
        assert re.match("error: .*this model takes no images", terminal.enter(command))
    terminal.enter("Hi")
    assert terminal.messages() == [*user("Hi"), assistant(test_terminal.FINE)]


def test_a_raw_chat_takes_no_image(chat):
    assert re.match("error: .*template", chat(SEER, "--raw").enter(f"/image {SMALL}"))
