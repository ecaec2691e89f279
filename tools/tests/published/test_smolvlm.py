"""SmolVLM's greedy answers about drawn pictures, against those of transformers in f32."""

import base64
import json
import re
import subprocess
import urllib.request

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
NEW_TOKENS = 16
ORIENTATION, TURN_RIGHT = 0x0112, 6
QUESTIONS = {
    "circle.png": "What shape is this, and what is its colour?",
    "sign.jpg": "What does the sign say?",
    "bars.png": "How many bars are there?",
}


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    circle = Image.new("RGB", (640, 320), "white")
    ImageDraw.Draw(circle).ellipse((200, 40, 440, 280), fill="red")
    circle.save(folder / "circle.png")

    # It is stored on its side, as a phone stores a photo.
    sign = Image.new("RGB", (900, 300), "yellow")
    ImageDraw.Draw(sign).text((60, 60), "NO ENTRY", fill="black", font=ImageFont.load_default(150))
    exif = Image.Exif()
    exif[ORIENTATION] = TURN_RIGHT
    sign.transpose(Image.Transpose.ROTATE_90).save(folder / "sign.jpg", exif=exif)

    bars = Image.new("L", (800, 200), 255)
    for nth in range(3):
        ImageDraw.Draw(bars).rectangle((100 + 220 * nth, 120 - 50 * nth, 240 + 220 * nth, 190), fill=40)
    bars.save(folder / "bars.png")
    return folder


@pytest.fixture(scope="module")
def expected(pictures):
    """For each picture: the prompt's length, the reply's tokens, and their text."""
    processor = AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)

    def answer(name):
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTIONS[name]}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=text, images=[load_image(str(pictures / name))], return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)[0, length:].tolist()
        return length, tokens, processor.decode(tokens, skip_special_tokens=True)

    return {name: answer(name) for name in QUESTIONS}


@pytest.fixture(scope="module")
def url(hipc):
    with subprocess.Popen([hipc, "serve", MODEL, "--port", "0", "--device", "cpu"], stderr=subprocess.PIPE, text=True) as server:
        yield next(found[0] for line in server.stderr if (found := re.search(r"http://\S+/v1", line)))
        server.kill()


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_command(hipc, pictures, expected, name):
    flags = ["--image", pictures / name, "-p", QUESTIONS[name], "--temp", "0", "-n", str(NEW_TOKENS), "--device", "cpu", "--json"]
    reply = json.loads(subprocess.run([hipc, "run", MODEL, *flags], stdout=subprocess.PIPE, check=True).stdout)
    print(f"{name}: {reply['text']}")
    assert (len(reply["prompt_tokens"]), reply["tokens"], reply["text"]) == expected[name]


@pytest.mark.parametrize("name", QUESTIONS)
def test_the_server(url, pictures, expected, name):
    image = {"url": "data:image/png;base64," + base64.b64encode((pictures / name).read_bytes()).decode()}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": QUESTIONS[name]}]
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": NEW_TOKENS}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as response:
        reply = json.load(response)
    length, _, text = expected[name]
    assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["message"]["content"].strip()) == (length, text.strip())
