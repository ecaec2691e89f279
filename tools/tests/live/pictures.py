"""Images for tests, and the tiny models that see them."""

import base64
import json
import random
import struct
import zlib

from live import FIXTURES

TOWERS = FIXTURES / "towers"
WIDE, TALL, SMALL = (TOWERS / f"{name}.png" for name in ("wide", "tall", "small"))
RGB, RGBA = 2, 6


def encoded(file):
    return base64.b64encode(file).decode()


def data_url(file):
    return f"data:image/png;base64,{encoded(file)}"


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


def png(width, height, rows, colours=RGB):
    """A PNG file whose header has this size, whatever the rows are."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, 8, colours, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows), level=1)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def noise(width, height, seed=0):
    """A PNG file that has about three bytes for each pixel."""
    source = random.Random(seed)
    return png(width, height, [source.randbytes(3 * width) for _ in range(height)])


def golden_chats(case):
    """What transformers makes of each chat, by the chat's name."""
    return {chat["name"]: chat for chat in json.loads((TOWERS / case / "golden.json").read_text())["chats"]}
