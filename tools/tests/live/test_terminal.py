"""The chat of `hipc run`, through a pseudo-terminal."""

import json
import os
import re
import shlex
import signal
import stat
import termios
import threading
from pathlib import Path

import pexpect
import pytest
from live import until, user
from scripted import Family
from trip import CHATML, GREETING, GREETING_THOUGHT, GREETING_TURN, HELLO, RULE, assistant, prompt_of, system, turn

ENTER, ALT_ENTER, BACKSPACE = "\r", "\x1b\r", "\x7f"
UP, DOWN, LEFT, HOME, DELETE = "\x1b[A", "\x1b[B", "\x1b[D", "\x1b[H", "\x1b[3~"
CTRL_A, CTRL_C, CTRL_D, CTRL_E, CTRL_K, CTRL_R, CTRL_U, CTRL_W = (chr(ord(letter) - 64) for letter in "ACDEKRUW")
MARK_PASTES, MARK_NO_PASTES = "\x1b[?2004h", "\x1b[?2004l"
PROMPT, MORE = "\x1b[K> ", "\x1b[K. "
ESCAPE_CODE = re.compile(r"\x1b\[[?\d;]*[A-Za-z]")

FINE = "Fine."
TICK = "tick " * 40
TICKS = 4000
CODE = "".join(f"\tprint({number}, 'Olá, 猫')  # /bye\n" for number in range(6000)) + "end"

GREETED = [*user(HELLO), assistant(GREETING)]
FOLLOW_UP = "Well, thank you. Where shall I go?"
ADVICE = "To Lisbon."


def pasted(text):
    """As a terminal sends it, once it has been asked to mark pastes."""
    return "\x1b[200~" + text.replace("\n", ENTER) + "\x1b[201~"


def saved_chat(messages):
    return {"format": "hipc-chat", "version": 1, "messages": messages}


class Terminal:
    """A chat, and the person in front of it."""

    def __init__(self, command, home, term):
        self.home = home
        environment = os.environ | {"HOME": str(home), "XDG_STATE_HOME": str(home / "state"), "TERM": term}
        words = ["-c", f"ulimit -c 0; exec {command}"]
        self.child = pexpect.spawn("sh", words, cwd=home, env=environment, encoding="utf-8", codec_errors="replace", timeout=30)
        self.child.maxread = 1 << 16
        self.child.ptyproc.delayafterclose = 0

    def press(self, keys):
        """A terminal takes only a few KB at a time, so a thread sends them while the test reads."""
        keyboard = os.fdopen(os.dup(self.child.child_fd), "wb")

        def send():
            with keyboard:
                keyboard.write(keys.encode(errors="surrogateescape"))

        threading.Thread(target=send, daemon=True).start()

    def wait_for(self, text):
        """What was shown before it, without escape codes."""
        self.child.expect_exact(text)
        self.raw = self.child.before
        return ESCAPE_CODE.sub("", self.raw).replace("\r", "")

    def submit(self, keys):
        """Returns when the editor has let go of the line."""
        self.press(keys)
        self.wait_for(MARK_NO_PASTES)

    def enter(self, keys, prompt=PROMPT):
        """What is shown between Enter and the next prompt."""
        self.submit(keys + ENTER)
        return self.wait_for(prompt).strip()

    def messages(self):
        self.enter("/save seen.json")
        path = self.home / "seen.json"
        messages = json.loads(path.read_text())["messages"]
        path.unlink()
        return messages

    def questions(self):
        return [message["content"] for message in self.messages() if message["role"] == "user"]

    def prompt_tokens(self, keys):
        """How many the model is given for a message, as `--verbose` logs it."""
        return int(re.search(r"prompt's (\d+) tokens", self.enter(keys))[1])

    def cpu_ticks(self):
        fields = Path(f"/proc/{self.child.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    def ending(self):
        """The exit code, or minus the signal."""
        self.child.expect(pexpect.EOF)
        self.child.wait()
        return -self.child.signalstatus if self.child.signalstatus else self.child.exitstatus

    def assert_restored(self):
        untouched, other_end = os.openpty()
        settings = termios.tcgetattr(untouched)
        os.close(untouched)
        os.close(other_end)
        assert termios.tcgetattr(self.child.child_fd) == settings
        shown = self.child.before
        assert shown.rfind(MARK_NO_PASTES) > shown.rfind(MARK_PASTES), "pastes are still marked"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    follow_up = turn([*GREETED, *user(FOLLOW_UP)], assistant(ADVICE))
    CHATML.write(folder / "guide", *GREETING_TURN, later=[follow_up])
    CHATML.write(folder / "mute")
    # These give one reply to anything of any length, since their template leaves the messages out.
    deaf = Family("?", special=["<s>", "</s>"], visible=[TICK], stops=["</s>"])
    deaf.write(folder / "deaf", "?", FINE)
    deaf.write(folder / "rude", "?", "a\x1b[2Jb\x07c")
    # Its reply is far more than a terminal buffers, so it cannot end before a test has read it.
    deaf.write(folder / "talkative", "?", TICK * TICKS)
    return folder


@pytest.fixture
def chat(hipc, models, tmp_path):
    """Starts chats that share a home, which is also their working folder."""
    terminals = []

    def start(model="deaf", *options, redirect="", term="xterm"):
        words = [Path(hipc).absolute(), "run", models / model, "--device", "cpu", "--threads", 1, *options]
        terminal = Terminal(f"{shlex.join(map(str, words))} {redirect}", tmp_path, term)
        terminals.append(terminal)
        terminal.greeting = terminal.wait_for("> " if term == "dumb" else PROMPT)
        return terminal

    yield start
    for terminal in terminals:
        terminal.child.kill(signal.SIGKILL)
        terminal.child.wait()
        terminal.child.close()


@pytest.fixture
def roomy(tiny):
    """A Llama with a token for each letter, and so large a context that a prompt can take minutes."""
    folder = tiny("llama")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 1 << 19}))
    return folder


def tokens_in(messages):
    return len(CHATML.encode(prompt_of(messages)))


# Replies


def test_a_reply_shows_its_thoughts_and_speed_and_the_next_follows_on(chat):
    terminal = chat("guide")
    assert "/help" in terminal.greeting
    *said, report = terminal.enter(HELLO).split("\n")
    assert said == [GREETING_THOUGHT, "", GREETING]
    assert re.fullmatch(rf"\[{len(CHATML.encode(GREETING_TURN[1]))} tokens, \d+\.\d tokens/s\]", report)
    assert terminal.enter(FOLLOW_UP).startswith(f"{ADVICE}\n")
    assert terminal.messages() == [*GREETED, *user(FOLLOW_UP), assistant(ADVICE)]


def test_only_the_replies_go_to_a_file(chat, tmp_path):
    terminal = chat("guide", redirect="> replies.txt")
    shown = terminal.enter(HELLO)
    assert GREETING_THOUGHT in shown and "tokens/s" in shown and GREETING not in shown
    terminal.enter(FOLLOW_UP)
    terminal.press(CTRL_D)
    assert terminal.ending() == 0
    assert (tmp_path / "replies.txt").read_text() == f"{GREETING}\n{ADVICE}\n"


def test_a_reply_cannot_steer_the_terminal(chat):
    terminal = chat("rude")
    assert terminal.enter("Hi").startswith("a\ufffd[2Jb\ufffdc\n")


def test_the_oldest_turn_makes_room_and_is_still_saved(chat):
    terminal = chat("mute", "--context", 256, "--system", RULE, "--verbose")
    first, second, third = (letter * 50 for letter in "abc")
    terminal.enter(first)
    assert terminal.prompt_tokens(second) == tokens_in([*system(RULE), *user(first), assistant(), *user(second)])
    shown = terminal.enter(third)
    assert "forgotten" in shown
    assert f"prompt's {tokens_in([*system(RULE), *user(second), assistant(), *user(third)])} tokens" in shown
    assert terminal.questions() == [first, second, third]


def test_a_message_past_the_context_is_refused_and_costs_no_turn(chat):
    terminal = chat("mute", "--context", 256, "--verbose")
    terminal.enter("first")
    shown = terminal.enter(pasted("x" * 9000))
    assert re.search(rf"error: .*\b{tokens_in(user('x' * 9000))} tokens.*\b256\b.*--context", shown)
    assert terminal.prompt_tokens("second") == tokens_in([*user("first"), assistant(), *user("second")])


# Commands


def test_help_lists_every_command(chat):
    terminal = chat()
    assert {"/system", "/clear", "/save", "/load", "/bye"} <= set(terminal.enter("/help").split())
    assert terminal.enter("/Help") == terminal.enter("/?") == terminal.enter("/help")
    assert terminal.messages() == []


def test_system_sets_shows_and_removes_the_message_and_clear_keeps_it(chat):
    terminal = chat("mute", "--system", "At first.", "--verbose")
    assert "At first." in terminal.enter("/system")
    terminal.enter("one")
    terminal.enter(f"/system {RULE}")
    assert terminal.prompt_tokens("two") == tokens_in([*system(RULE), *user("one"), assistant(), *user("two")])
    terminal.enter("/clear")
    assert terminal.messages() == system(RULE)
    assert terminal.prompt_tokens("three") == tokens_in([*system(RULE), *user("three")])
    assert "no system message" in terminal.enter('/system ""')
    assert terminal.messages() == [*user("three"), assistant()]


def test_a_raw_chat_takes_no_system_message(chat):
    assert "template" in chat("mute", "--raw").enter(f"/system {RULE}")


def test_what_is_a_command_and_what_is_a_message(chat):
    terminal = chat()
    messages = ["/usr/bin is what?", "// a comment", " /bye", "/"]
    for message in messages:
        terminal.enter(message)
    terminal.enter('"""/bye"""')
    for nothing in ["", "   "]:
        assert terminal.enter(nothing) == ""
    assert re.search("error: .*/halp.*/help", terminal.enter("/halp"))
    assert terminal.questions() == [*messages, "/bye"]


@pytest.mark.parametrize("keys", ["/clear all", "/bye is a word", pasted("/clear\nthe table")], ids=["clear", "bye", "paste"])
def test_a_command_drops_no_text_in_silence(chat, keys):
    terminal = chat()
    terminal.enter("kept")
    assert re.match("error: /.* takes nothing", terminal.enter(keys))
    assert terminal.questions() == ["kept"]


def test_a_saved_chat_goes_on_in_another_run(chat, tmp_path):
    first = chat("guide")
    first.enter(HELLO)
    first.enter("/save '~/my chat.json'")
    assert json.loads((tmp_path / "my chat.json").read_text()) == saved_chat(GREETED)

    second = chat("guide", "--system", "This one is replaced.")
    assert "2 messages" in second.enter("/load my chat.json")
    assert second.enter(FOLLOW_UP).startswith(ADVICE)
    second.enter("/save my chat.json")
    assert json.loads((tmp_path / "my chat.json").read_text()) == saved_chat([*GREETED, *user(FOLLOW_UP), assistant(ADVICE)])


def test_load_reads_a_chat_as_windows_saves_it(chat, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(saved_chat(GREETED), indent=2), encoding="utf-8-sig", newline="\r\n")
    terminal = chat()
    terminal.enter("/load chat.json")
    assert terminal.messages() == GREETED


def test_bad_and_foreign_files_change_neither_the_chat_nor_themselves(chat, tmp_path):
    files = {
        "notes.txt": (b"Buy milk.\n", "no saved chat"),
        "image.png": (b"\x89PNG\r\n\x1a\n\xff", "UTF-8|no saved chat"),
        "request.json": (json.dumps({"messages": GREETED}).encode(), "no saved chat"),
        "list.json": (json.dumps(GREETED).encode(), "no saved chat"),
        "cut.json": (json.dumps(saved_chat(GREETED)).encode()[:-9], "line 1"),
        "newer.json": (json.dumps(saved_chat(GREETED) | {"version": 3}).encode(), "version"),
        "role.json": (json.dumps(saved_chat([*GREETED, {"role": "bot", "content": ""}])).encode(), r"messages\[2\].*bot"),
        "content.json": (json.dumps(saved_chat([{"role": "user"}])).encode(), "content"),
    }
    terminal = chat()
    terminal.enter("kept")
    for name, (content, cause) in files.items():
        (tmp_path / name).write_bytes(content)
        assert re.match(f"error: {name}: .*({cause})", terminal.enter(f"/load {name}"))
        assert re.match(f"error: {name}: ", terminal.enter(f"/save {name}"))
        assert (tmp_path / name).read_bytes() == content

    (tmp_path / "folder").mkdir()
    os.mkfifo(tmp_path / "pipe")
    for command in ("/load", "/save"):
        assert re.match("error: .*name of a file", terminal.enter(command))
        for name in ("folder", "pipe", "absent/chat.json"):
            assert re.match(f"error: .*{name}", terminal.enter(f"{command} {name}"))
    assert terminal.questions() == ["kept"]
    assert {path.name for path in tmp_path.iterdir()} == {*files, "folder", "pipe", "state"}


# Editing and history


def test_keys_edit_the_line(chat):
    edits = {
        f"helo{LEFT}l": "hello",
        f"a猫é{BACKSPACE}{BACKSPACE}b": "ab",
        f"two{CTRL_A}one {CTRL_E} three": "one two three",
        f"xkeep{HOME}{DELETE}": "keep",
        f"wrong{CTRL_U}right": "right",
        f"one word{CTRL_W}more": "one more",
        f"headtail{LEFT * 4}{CTRL_K}": "head",
        f"xy{LEFT}{CTRL_D}": "x",
        f"upper{ALT_ENTER}lower": "upper\nlower",
    }
    terminal = chat()
    for keys in edits:
        terminal.enter(keys)
    assert terminal.questions() == list(edits.values())


def test_a_fence_joins_lines(chat):
    terminal = chat()
    for line in ['"""one', "", "/bye", "  two"]:
        terminal.enter(line, MORE)
    terminal.enter('"""')
    assert terminal.questions() == ["one\n\n/bye\n  two"]


def test_history_outlasts_a_kill_and_is_private(chat, tmp_path):
    lines = "a \\n path\n\tand 猫"
    first = chat()
    for keys in ["an old question", pasted(lines), "the last", " a secret"]:
        first.enter(keys)
    first.child.kill(signal.SIGKILL)
    history = tmp_path / "state/hipc/history"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600
    assert "secret" not in history.read_text()

    second = chat()
    for keys in [UP + UP + DOWN + " again", CTRL_R + "old", CTRL_R + "path"]:
        second.enter(keys)
    assert second.questions() == ["the last again", "an old question", lines]


def test_a_chat_works_where_no_history_can_be_kept(chat, tmp_path):
    (tmp_path / "state").write_text("not a folder")
    terminal = chat()
    terminal.enter("once")
    terminal.enter(UP)
    assert terminal.questions() == ["once", "once"]


def test_bytes_that_are_not_utf8_are_refused(chat):
    terminal = chat()
    terminal.submit("caf\udcff")
    assert "UTF-8" in terminal.wait_for(PROMPT)
    terminal.enter("next")
    assert terminal.questions() == ["next"]


# Pastes


@pytest.mark.parametrize("text", [CODE, "word " * 200_000 + "end", '"""A docstring."""\ndef f(): pass'], ids=["lines", "line", "docstring"])
def test_a_marked_paste_is_one_message(chat, text):
    terminal = chat()
    assert terminal.enter(pasted(text)).startswith(FINE)
    assert terminal.questions() == [text]


def test_a_marked_paste_waits_for_enter(chat):
    terminal = chat()
    terminal.press("Fix: " + pasted("one\ntwo\n"))
    terminal.wait_for("two")
    terminal.enter("Thanks.")
    assert terminal.questions() == ["Fix: one\ntwo\nThanks."]


def test_each_line_of_an_unmarked_paste_is_a_whole_message(chat):
    lines = ["word " * 4000 + "end", "a\ttab", "more " * 2000 + "end"]
    terminal = chat()
    terminal.press(ENTER.join(lines) + ENTER)
    for _ in lines:
        terminal.wait_for(FINE)
    terminal.wait_for(PROMPT)
    assert terminal.questions() == lines


def test_an_unmarked_paste_in_a_fence_is_one_message(chat):
    text = CODE[-30_000:]
    terminal = chat()
    terminal.press(f'"""\n{text}\n"""\n'.replace("\n", ENTER))
    terminal.wait_for(FINE)
    terminal.wait_for(PROMPT)
    assert terminal.questions() == [text]


def test_all_of_a_paste_reaches_the_model(chat, roomy):
    text = "A line of it.\n" * 400 + "end"
    terminal = chat(roomy, "--context", 16384, "-n", 1, "--verbose")
    markers = ["<s>", "<turn>", "<turn>"]
    assert terminal.prompt_tokens(pasted(text)) == len(markers) + len(f"user:{text};assistant:")


@pytest.mark.parametrize("keys", [pasted, str], ids=["marked", "unmarked"])
def test_a_paste_during_a_reply_waits_whole_and_unseen(chat, keys):
    text = "word " * 3000 + "end"
    terminal = chat("talkative", "-n", 1000)
    terminal.submit("first" + ENTER)
    terminal.wait_for("tick")
    assert MARK_PASTES in terminal.raw
    terminal.press(keys(text))
    assert "word" not in terminal.wait_for(PROMPT)
    terminal.wait_for("end")
    terminal.enter("")
    assert terminal.questions() == ["first", text]


def test_a_plain_terminal_gets_no_codes_and_cuts_no_line_in_silence(chat, tmp_path):
    terminal = chat(term="dumb")
    for keys, expected in [("short", FINE), ("x" * 9000, "not sent"), ("/save chat.json", "saved")]:
        terminal.press(keys + ENTER)
        assert expected in terminal.wait_for("> ")
        assert "\x1b" not in terminal.raw
    assert json.loads((tmp_path / "chat.json").read_text()) == saved_chat([*user("short"), assistant(FINE)])


# Ctrl-C, and leaving


def test_ctrl_c_stops_only_the_reply_and_keeps_what_it_said(chat):
    terminal = chat("talkative")
    for question in ("one", "two"):
        terminal.submit(question + ENTER)
        terminal.wait_for("tick")
        terminal.press(CTRL_C)
        assert terminal.wait_for(PROMPT)[-20:].endswith("[stopped]\n")
    messages = terminal.messages()
    assert messages[::2] == [*user("one"), *user("two")]
    for reply in messages[1::2]:
        ticks = reply["content"].count(TICK)
        assert 0 < ticks < TICKS and reply["content"].strip() == (TICK * ticks).strip()


def test_ctrl_c_stops_a_long_prompt_and_takes_it_back(chat, roomy):
    options = ["--context", 1 << 19, "-n", 8, "--temp", 0]
    undisturbed = chat(roomy, *options)
    undisturbed.enter("short")

    terminal = chat(roomy, *options)
    terminal.submit(pasted("A line of it.\n" * 25_000) + ENTER)
    before = terminal.cpu_ticks()
    until(lambda: terminal.cpu_ticks() > before + 50, "the prefill to be under way")
    terminal.press(CTRL_C)
    assert "[stopped]" in terminal.wait_for(PROMPT)
    terminal.enter("short")
    assert terminal.messages() == undisturbed.messages()


def test_ctrl_c_at_the_prompt_drops_the_line_or_the_fence(chat):
    terminal = chat()
    terminal.submit("never mind" + CTRL_C)
    assert "/bye" in terminal.wait_for(PROMPT)
    terminal.enter('"""nor this', MORE)
    terminal.submit(CTRL_C)
    terminal.wait_for(PROMPT)
    assert terminal.enter("this").startswith(FINE)
    assert terminal.questions() == ["this"]


@pytest.mark.parametrize("keys", ["/bye" + ENTER, CTRL_D], ids=["bye", "ctrl-d"])
def test_leaving_restores_the_terminal(chat, keys):
    terminal = chat()
    terminal.enter("Hi")
    terminal.press(keys)
    assert terminal.ending() == 0
    terminal.assert_restored()


@pytest.mark.parametrize("in_reply", [False, True], ids=["at the prompt", "in a reply"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT], ids=lambda number: number.name)
def test_a_signal_restores_the_terminal(chat, number, in_reply):
    terminal = chat("talkative")
    if in_reply:
        terminal.submit("Hi" + ENTER)
        terminal.wait_for("tick")
    terminal.child.kill(number)
    assert terminal.ending() == -number
    terminal.assert_restored()


def test_a_closed_pipe_ends_the_chat_and_restores_the_terminal(chat, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    terminal = chat(redirect="> pipe")
    os.close(reader)
    terminal.press("Hi" + ENTER)
    assert terminal.ending() == 0
    terminal.assert_restored()
