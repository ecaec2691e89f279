"""Each program must make the same model of a config as of the explicit config that transformers' class resolves it to."""

import json
import re
import subprocess
from dataclasses import dataclass
from fnmatch import fnmatchcase

import pytest
from config_cases import CASES
from config_classes import DeepseekConfig, class_of, resolve, text_of
from config_variants import variants
from program_files import PROGRAMS, listed_model_types
from transformers import CONFIG_MAPPING

CONTEXT_KEYS = ("max_position_embeddings", "n_positions")
LONGEST_CONTEXT = 2**24
# The variants in which every key either has an effect or is known to be harmless. Others may earn a warning.
QUIET = ("as it is", "* in full", "* with type", "* with both types", "* with rope_theta outside", "alias *", "layer type *", "empty *")


@dataclass(frozen=True)
class Outcome:
    # The tape's hash, which covers shapes and literals. A refused config has none.
    hash: str | None
    messages: str


class Compiler:
    """Runs a case's program on configs, once for each."""

    def __init__(self, hipc, case, folder):
        self.hipc = hipc
        self.config_path = folder / "config.json"
        self.outcomes = {}
        program = PROGRAMS[case.program]
        if case.target_program is None:
            self.model = [program, self.config_path]
            return
        if case.target is None:
            target, draft = self.config_path, "mtp"
        else:
            target, draft = folder / "target.json", self.config_path
            target.write_text(json.dumps(case.target))
        self.model = [PROGRAMS[case.target_program], target, "--draft", draft, "--draft-program", program, "--draft-pass"]

    def run(self, command, config, *flags):
        self.config_path.write_text(json.dumps(config))
        done = subprocess.run([self.hipc, command, *self.model, *flags], capture_output=True, text=True, check=False)
        assert done.returncode == 0 or "error" in done.stderr, f"hipc ended with {done.returncode}: {done.stderr}"
        return done

    def tape(self, config):
        key = json.dumps(config, sort_keys=True)
        if key not in self.outcomes:
            done = self.run("tape", config, "--random", "bf16", "--hash")
            self.outcomes[key] = Outcome(done.stdout.strip() if done.returncode == 0 else None, done.stderr)
        return self.outcomes[key]

    def context(self, config):
        """No tape shows the model's context, but the complaint about a longer one does."""
        messages = self.run("check", config, "--context", str(LONGEST_CONTEXT)).stderr
        numbers = {int(found) for found in re.findall(r"\b\d+\b", messages.replace(str(self.config_path), ""))}
        return numbers - {LONGEST_CONTEXT}


def matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def fault(compiler, case, name, config):
    """What is wrong with hipc's reading of one variant, if anything."""
    explicit = resolve(case, config)
    if explicit is None:
        # To a program, a null that the class has no use for is an absent key.
        if "null" in name.split() or matches(name, case.tolerates) or compiler.tape(config).hash is None:
            return None
        return "transformers rejects it, and hipc does not"

    found = compiler.tape(config)
    if found.hash is None:
        return None if matches(name, (*case.refuses, "other is_causal")) else f"hipc refuses it:\n{found.messages}"
    expected = compiler.tape(explicit)
    if found.hash != expected.hash:
        return f"the tape is not that of {json.dumps(explicit)}\n{expected.messages}"
    if matches(name, QUIET) and (found.messages or expected.messages):
        return f"hipc warns of it, or of the explicit config: {found.messages or expected.messages}"

    # The two would also agree if hipc did not read the key at all, or if the hash did not show it.
    key = name.removeprefix("other ")
    must_show = key != name and key not in (*case.inert, *CONTEXT_KEYS)
    if must_show and found.hash == compiler.tape(case.config()).hash:
        return "the tape is that of the first value"
    return None


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_spelling_gives_the_tape_of_the_explicit_config(hipc, case, tmp_path):
    compiler = Compiler(hipc, case, tmp_path)
    assert resolve(case, case.config()) is not None, "transformers rejects the case itself"
    faults = {name: fault(compiler, case, name, config) for name, config in variants(case)}
    report = "\n".join(f"{name}: {text}" for name, text in faults.items() if text)
    if report:
        pytest.fail(report, pytrace=False)


@pytest.mark.parametrize("case", [case for case in CASES if case.target_program is None], ids=str)
def test_the_context_is_that_of_the_class(hipc, case, tmp_path):
    compiler = Compiler(hipc, case, tmp_path)
    chosen = {name: config for name, config in variants(case) if name.split()[-1] in CONTEXT_KEYS and not name.startswith("null")}
    assert chosen
    for name, config in chosen.items():
        explicit = text_of(resolve(case, config))
        expected = {explicit[key] for key in CONTEXT_KEYS if key in explicit}
        assert compiler.context(config) == expected, name


def test_every_case_is_of_a_type_that_its_program_lists():
    for case in CASES:
        assert "architectures" in case.keys or case.model_type in listed_model_types(PROGRAMS[case.program]), case


def test_every_drafter_has_a_case():
    """test_defaults.py tries the other programs, whether or not they have a case here."""
    drafters = {name for name, path in PROGRAMS.items() if path.parent.name == "drafters"}
    assert drafters <= {case.program for case in CASES}


def test_only_a_family_that_transformers_lacks_has_a_class_of_ours():
    assert class_of("deepseek") is DeepseekConfig
    assert "deepseek" not in CONFIG_MAPPING
