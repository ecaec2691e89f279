"""Codex CLI and Claude Code each run one tool call and finish, against a model that follows a script.

An agent runs with an empty home and environment, in a network namespace that has only loopback and the server.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from live import MODEL, Server, user
from trip import CHATML, as_tools, assistant, chatml, turn

KEY = "sk-tested"
QUESTION = "What does the note say?"
NOTE = "The ferry leaves at nine."
ANSWER = "It says that the ferry leaves at nine."

# A script is tied to positions, and an agent's own instructions change with its version and its folder. So the template keeps
# only the tool, the question, the assistant's turn and the note. If one of them is lost on the way, the reply is garbled.
# Other conversations stay whole, since the server renders some to learn what the template can do.
FILTER = """
{%- set kept = namespace(messages=[], tools=[]) -%}
{%- for tool in tools or [] if tool.function.name == 'TOOL' -%}
    {%- set kept.tools = [tool.function.name] -%}
{%- endfor -%}
{%- for message in messages -%}
    {%- if message.role == 'assistant' -%}
        {%- set kept.messages = kept.messages + [message] -%}
    {%- elif message.role == 'user' and 'QUESTION' in message.content -%}
        {%- set kept.messages = kept.messages + [{'role': 'user', 'content': 'QUESTION'}] -%}
    {%- elif message.role == 'tool' and 'NOTE' in message.content -%}
        {%- set kept.messages = kept.messages + [{'role': 'tool', 'content': 'NOTE'}] -%}
    {%- endif -%}
{%- endfor -%}
{%- if kept.messages and kept.messages[0].content == 'QUESTION' -%}
    {%- set messages = kept.messages -%}
    {%- set tools = kept.tools -%}
{%- endif -%}
"""

CODEX_CONFIG = """
model = "{model}"
model_provider = "hipc"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false

[model_providers.hipc]
name = "hipc"
base_url = "{url}/v1"
env_key = "HIPC_API_KEY"
"""


class IsolatedServer(Server):
    """A server in a network namespace of its own, which other commands may join."""

    def __init__(self, *words):
        super().__init__(*words)
        self.command = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *self.command]

    def run_beside(self, command, home, **variables):
        """The output of a command, whose working folder has the note."""
        folder = home / "work"
        folder.mkdir()
        (folder / "note.txt").write_text(NOTE)
        join = [shutil.which("nsenter"), "--target", str(self.process.pid), "--user", "--net", "--preserve-credentials"]
        environment = {"HOME": str(home), "PATH": f"{Path(shutil.which('node')).parent}:{os.defpath}"} | variables
        options = {"cwd": folder, "env": environment, "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run([*join, *command], timeout=120, check=True, **options).stdout


@pytest.fixture
def packages(pytestconfig):
    folder = Path(pytestconfig.getoption("--agents")).absolute() / "node_modules"
    assert folder.is_dir(), f"run: npm install --prefix {folder.parent} @openai/codex @anthropic-ai/claude-code"
    return folder


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def reader(folder, tool, arguments):
    """A checkpoint that calls `tool`, and gives the answer once it has seen the note."""
    family = chatml(FILTER.replace("TOOL", tool).replace("QUESTION", QUESTION).replace("NOTE", NOTE) + CHATML.template)
    tools = as_tools([{"name": tool}])
    call = assistant("I will look.", "Read the file.", [(tool, arguments)])
    history = [*user(QUESTION), call, {"role": "tool", "content": NOTE}]
    turns = [turn(user(QUESTION), call, family, tools=tools), turn(history, assistant(ANSWER, "Now answer."), family, tools=tools)]
    return family.write(folder, later=turns)


# Under the name of a model that it knows, Codex sends other tools and fields.
@pytest.mark.parametrize("model", [MODEL, "gpt-5.5"])
def test_codex_reads_a_file_and_answers(hipc, packages, home, tmp_path, model):
    weights = reader(tmp_path / "model", "exec_command", {"cmd": "cat note.txt"})
    with IsolatedServer(hipc, weights, "--api-key", KEY, "--alias", "gpt-*") as server:
        (home / ".codex").mkdir()
        (home / ".codex" / "config.toml").write_text(CODEX_CONFIG.format(model=model, url=server.url))
        output = server.run_beside([packages / ".bin" / "codex", "exec", "--skip-git-repo-check", QUESTION], home, HIPC_API_KEY=KEY)
    assert output.strip() == ANSWER


@pytest.mark.parametrize("named", [{"ANTHROPIC_MODEL": MODEL}, {}], ids=["by id", "by alias"])
def test_claude_code_reads_a_file_and_answers(hipc, packages, home, tmp_path, named):
    processor = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]
    claude = packages / "@anthropic-ai" / f"claude-code-linux-{processor}" / "claude"
    weights = reader(tmp_path / "model", "Bash", {"command": "cat note.txt"})
    quiet = dict.fromkeys(["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"], "1")
    with IsolatedServer(hipc, weights, "--api-key", KEY, "--alias", "claude-*") as server:
        command = [claude, "-p", QUESTION, "--allowedTools", "Bash(cat note.txt)"]
        output = server.run_beside(command, home, ANTHROPIC_BASE_URL=server.url, ANTHROPIC_API_KEY=KEY, **quiet, **named)
    assert output.strip() == ANSWER
