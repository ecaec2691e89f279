"""Writes the files under fixtures/, with the pixels that transformers and torchvision give for them.

It needs torch, torchvision 0.27 or later, transformers and Pillow, on a CPU with AVX2: elsewhere torchvision may resize in floats.
An expected image is a binary PPM file, so that the tests read it without the code that they test.
"""

import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from PIL import Image, PngImagePlugin
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import resize
from transformers.image_utils import load_image

FIXTURES = Path(__file__).parent / "fixtures"
ORIENTATION = 0x112
RANDOM = np.random.default_rng(0)
# Heights and widths: both smaller, both larger, one of each, one axis alone, and a single pixel.
RESIZES = [(7, 5), (25, 41), (30, 9), (19, 17), (8, 23), (1, 1)]


def noise(channels: int, most: int = 255) -> np.ndarray:
    return RANDOM.integers(0, most, (5, 7, channels), endpoint=True)


def noisy(mode: str) -> Image.Image:
    return Image.frombytes(mode, (7, 5), noise(Image.getmodebands(mode)).astype(np.uint8).tobytes())


def smooth() -> Image.Image:
    """An image that is more like a photo, with sides that are no multiple of a JPEG's blocks."""
    return noisy("RGB").resize((3, 3)).resize((21, 18), Image.Resampling.BICUBIC)


def saved(image: Image.Image, kind: str, **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def exif(orientation: int) -> bytes:
    tags = Image.Exif()
    tags[ORIENTATION] = orientation
    return tags.tobytes()


def chunk(name: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def deep_png(samples: np.ndarray) -> bytes:
    """A PNG of 16-bit samples, most of whose forms Pillow cannot write."""
    height, width, channels = samples.shape
    colours = {1: 0, 2: 4, 3: 2, 4: 6}[channels]
    header = struct.pack(">IIBBBBB", width, height, 16, colours, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def lossless_files() -> dict[str, bytes]:
    rgb = noisy("RGB")
    palette = rgb.quantize(12)
    files = {f"{mode.lower()}.png": saved(noisy(mode), "PNG") for mode in ["RGB", "RGBA", "L", "LA"]}
    files["one-bit.png"] = saved(rgb.convert("1"), "PNG")
    files["palette-trns.png"] = saved(palette, "PNG", transparency=bytes([0, 128, 255, 7]))
    files["rgb-trns.png"] = saved(rgb, "PNG", transparency=rgb.getpixel((1, 1)))
    files["l-16.png"] = deep_png(noise(1, 65535) >> noise(1, 12))
    for name, channels in {"la": 2, "rgb": 3, "rgba": 4}.items():
        files[f"{name}-16.png"] = deep_png(noise(channels, 65535))
    for orientation in range(1, 9):
        files[f"turn-{orientation}.png"] = saved(rgb, "PNG", exif=exif(orientation))
    plain = saved(rgb, "PNG")
    files["turn-after-pixels.png"] = plain[:-12] + chunk(b"eXIf", exif(6)[6:]) + plain[-12:]
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", "<tiff:Orientation>8</tiff:Orientation>")
    files["turn-xmp.png"] = saved(rgb, "PNG", pnginfo=text)
    files["turn.webp"] = saved(rgb, "WEBP", lossless=True, exif=exif(6))
    files["turn-xmp.webp"] = saved(rgb, "WEBP", lossless=True, xmp=b'<x tiff:Orientation="5"/>')
    files["turn.tiff"] = saved(rgb, "TIFF", exif=exif(6), compression="tiff_lzw")
    for kind in ["GIF", "PNG", "WEBP"]:
        files[f"animated.{kind.lower()}"] = saved(rgb, kind, save_all=True, append_images=[noisy("RGB")], lossless=True)
    files["transparent.gif"] = saved(palette, "GIF", transparency=3)
    files["rgba.webp"] = saved(noisy("RGBA"), "WEBP", lossless=True, exact=True)
    files["lossy.webp"] = saved(smooth(), "WEBP")
    files["rgb.bmp"] = saved(rgb, "BMP")
    files["palette.bmp"] = saved(palette, "BMP")
    files["rgba.tiff"] = saved(noisy("RGBA"), "TIFF", compression="tiff_adobe_deflate")
    files["fax.tiff"] = saved(rgb.convert("1"), "TIFF", compression="group4")
    return files


def jpeg_files() -> dict[str, bytes]:
    photo = smooth()
    files = {f"chroma-{name}.jpg": saved(photo, "JPEG", subsampling=index) for index, name in enumerate(["444", "422", "420"])}
    files["progressive.jpg"] = saved(photo, "JPEG", progressive=True)
    files["restarts.jpg"] = saved(photo, "JPEG", restart_marker_blocks=1)
    files["grey.jpg"] = saved(photo.convert("L"), "JPEG")
    files["cmyk.jpg"] = saved(Image.merge("CMYK", [*photo.split(), smooth().convert("L")]), "JPEG")
    files["turn.jpg"] = saved(photo, "JPEG", exif=exif(6))
    files["turn-xmp.jpg"] = saved(photo, "JPEG", xmp=b'<x tiff:Orientation="8"/>')
    # A thumbnail has an end marker of its own, and phones put a video after the last one.
    files["thumbnail.jpg"] = saved(photo, "JPEG", exif=exif(1) + saved(noisy("L"), "JPEG", optimize=True)) + b"trailer"
    return files


def write_resizes() -> None:
    # Black and white among the noise make the sharper filters overshoot. The height is one band and a part of one.
    pixels = RANDOM.integers(-128, 384, (19, 23, 3)).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(FIXTURES / "resized/source.ppm")
    source = torch.from_numpy(pixels).permute(2, 0, 1).contiguous()
    for mode in [InterpolationMode.BILINEAR, InterpolationMode.BICUBIC, InterpolationMode.LANCZOS]:
        for height, width in RESIZES:
            resized = resize(source, [height, width], mode, antialias=True)
            Image.fromarray(resized.permute(1, 2, 0).numpy()).save(FIXTURES / f"resized/{mode.value}-{height}x{width}.ppm")


def main() -> None:
    shutil.rmtree(FIXTURES, ignore_errors=True)
    for folder in ["files", "decoded", "resized"]:
        (FIXTURES / folder).mkdir(parents=True)
    for name, file in (lossless_files() | jpeg_files()).items():
        path = FIXTURES / "files" / name
        path.write_bytes(file)
        load_image(str(path)).save(FIXTURES / f"decoded/{name}.ppm")
    write_resizes()


if __name__ == "__main__":
    main()
