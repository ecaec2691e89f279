"""One published template, as Jinja2 renders it and as `hipc serve` runs it."""

import json
import re
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import jinja2.sandbox
import scripted
from live import MODEL, Server, user

# Positions after each script, in which the model stops as soon as it may.
SLACK = 16
# Room for a call of which a grammar alone decides, with all the white space that it allows.
LONGEST_FREE_REPLY = 2048


def tojson(value, ensure_ascii=False, **options):
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def raise_exception(message):
    raise jinja2.TemplateError(message)


def compiled(source):
    """With the settings, filters and functions of transformers. Its `generation` block writes nothing of its own."""
    options = {"trim_blocks": True, "lstrip_blocks": True, "extensions": ["jinja2.ext.loopcontrols"]}
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(**options)
    environment.filters["tojson"] = tojson
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": time.strftime}
    return environment.from_string(re.sub(r"(\{%-?\s*(?:end)?)generation(\s*-?%\})", r"\1with\2", source))


class Stage:
    def __init__(self, hipc, path, row):
        self.hipc, self.row = hipc, row
        self.family = scripted.Family(path.read_text(), row.tokens.special, row.tokens.visible, row.tokens.stops)
        self.template = compiled(self.family.template)
        self.named_tokens = {"bos_token": row.tokens.special[0], "eos_token": row.tokens.stops[0]}

    def render(self, messages, tools=None, prompt=True, **variables):
        variables = self.named_tokens | self.row.variables | variables
        text = self.template.render(messages=messages, tools=tools, documents=None, add_generation_prompt=prompt, **variables)
        for theirs, ours in self.row.differences.items():
            text = text.replace(theirs, ours)
        return text

    def fields(self, **fields):
        """Those of a request, with the variables that the template cannot do without."""
        return fields | ({"chat_template_kwargs": self.row.variables} if self.row.variables else {})

    @contextmanager
    def serve(self, context, scripts=(), **config):
        """`scripts` has pairs of a prompt's length and what the model says after it. `config` goes in tokenizer_config.json."""
        with tempfile.TemporaryDirectory() as folder:
            with patch.object(scripted, "CONTEXT", context):
                model = self.family.write(Path(folder) / "model", later=[("." * length, said) for length, said in scripts])
            path = model / "tokenizer_config.json"
            path.write_text(json.dumps(json.loads(path.read_text()) | self.named_tokens | config))
            with Server(self.hipc, model, "--threads", 1, "--parallel", 2) as server:
                yield server

    def tokens(self, server, **fields):
        return server.post("/tokenize", model=MODEL, **self.fields(**fields))["tokens"]

    def prompt(self, server, **fields):
        """As text. Each marker in it must be its token."""
        tokens = self.tokens(server, **fields)
        text = server.post("/detokenize", model=MODEL, tokens=tokens)["prompt"]
        assert tokens == self.family.encode(text)
        return text

    @contextmanager
    def saying(self, mute, scenes):
        """One model for several scenes, each of which is a request and a script. Yields its client, and the requests.

        The model goes by position alone, so a request's question is padded until its reply starts where no other one lies.
        `mute` is any server with this template, and counts the prompts.
        """
        requests, scripts, end = {}, [], 0
        for name, (fields, said) in scenes.items():
            *earlier, question = fields["messages"]
            length = len(self.tokens(mute, **fields))
            start = max(length, end)
            messages = [*earlier, *user(question["content"] + "." * (start - length))]
            spoken = len(self.family.encode(said))
            requests[name] = {"messages": messages, "temperature": 0, "extra_body": self.fields(**fields) | {"messages": messages}}
            scripts.append((start, said))
            end = start + spoken + SLACK
        with self.serve(end + LONGEST_FREE_REPLY, scripts) as server:
            yield server.client, requests
