"""Opens images, PDFs and text for a model. This runs as a child process: see `sandbox.py`.

A file may be built to exhaust whatever opens it, so the system limits this process's memory, and
its parent limits its time. It imports nothing of appkit, and each library when it is first needed.
"""

import gzip
import io
import json
import logging
import os
import re
import signal
import sys
import zipfile
from collections.abc import Callable
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import IO, TYPE_CHECKING

import msgspec
from msgspec import Struct

if TYPE_CHECKING:
    from PIL import Image

MAX_MEMORY_BYTES = 1 << 30
MAX_HELD_BYTES = 4 << 20  # a larger file waits on the disk
MAX_PIXELS = 64_000_000
MAX_EDGE = 2000  # Claude refuses more in a request with many images, and none looks closer
MAX_PAGE_BYTES = 32 << 20  # of a PDF page's drawing commands, unpacked
MAX_UNPACKED_BYTES = 1 << 30
PAGES_SECONDS = 5.0  # of CPU time for a PDF, after which it gives what it has
LEAD_CHARS = 300  # shown before a text that was searched for

_FORMATS = "PNG", "JPEG", "GIF", "WEBP"
_ORIENTATION = 0x0112


class Scale(Struct, frozen=True, tag=True):
    """Asks for a `Picture`."""

    max_bytes: int


class Read(Struct, frozen=True, tag=True):
    """Asks for an `Excerpt`. Plain text is a document of one page."""

    is_pdf: bool
    chars: int
    page: int = 1
    offset: int = 0
    find: str = ""
    encoding: str = ""  # of plain text. Without it, UTF-8 or UTF-16


class Check(Struct, frozen=True, tag=True):
    """Asks whether an image or an archive is safe to unpack. None says that it is."""

    is_image: bool


class Picture(Struct, frozen=True, tag=True):
    media_type: str
    data: bytes


class Passage(Struct, frozen=True):
    page: int
    offset: int
    text: str


class Excerpt(Struct, frozen=True, tag=True):
    passages: list[Passage]
    rest: tuple[int, int] | None  # the page and the offset at which it goes on
    length: int  # in pages for a PDF, and else in characters
    is_garbled: bool = False  # some of the file's bytes are not valid in its encoding


class Unreadable(Struct, frozen=True, tag=True):
    problem: str  # follows the file's name
    is_bomb: bool = False


Task = Scale | Read | Check
Reply = Picture | Excerpt | Unreadable | None

BOMB = Unreadable("takes far more memory or time to open than a file of its size should", True)


class _OutOfTime(BaseException):
    """It is not an `Exception`, because pypdf catches those."""


def send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(4))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes:
    """Empty for an empty frame, and when the pipe has closed."""
    return pipe.read(int.from_bytes(pipe.read(4)))


def _image(file: IO[bytes], task: Scale | Check) -> Picture | Unreadable | None:
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = None  # its check comes too early for a JPEG, which can open small
    image = Image.open(file, formats=_FORMATS)
    width, height = image.size
    shrink = max(width / MAX_EDGE, height / MAX_EDGE, 1)
    image.draft(None, (int(width / shrink) or 1, int(height / shrink) or 1))
    if image.width * image.height > MAX_PIXELS:
        return Unreadable(f"has {width:,} by {height:,} pixels, and the limit is 64 million", True)
    if isinstance(task, Check):
        image.verify()
        return None
    image.load()
    is_plain = image.format in ("PNG", "JPEG") and image.mode in ("RGB", "L")
    is_upright = image.getexif().get(_ORIENTATION, 1) == 1
    if is_plain and is_upright and shrink == 1 and file.seek(0, os.SEEK_END) <= task.max_bytes:
        file.seek(0)
        return Picture(f"image/{image.format}".lower(), file.read())
    return _redrawn(image, task.max_bytes)


def _redrawn(image: "Image.Image", max_bytes: int) -> Picture:
    from PIL import ImageOps

    is_photo = image.format in ("JPEG", "MPO")
    ImageOps.exif_transpose(image, in_place=True)
    image = _opaque(image)
    data = _saved(image, "JPEG", quality=85)
    # PNG keeps the letters of a screenshot sharp, but is slow and large where JPEG is not small.
    if not is_photo and len(data) <= max_bytes and len(exact := _saved(image, "PNG")) <= max_bytes:
        return Picture("image/png", exact)
    while len(data) > max_bytes:
        edge = int(max(image.size) * 0.9 * (max_bytes / len(data)) ** 0.5)
        image.thumbnail((edge, edge))
        data = _saved(image, "JPEG", quality=85)
    return Picture("image/jpeg", data)


def _opaque(image: "Image.Image") -> "Image.Image":
    """Scaled down, and on white: a model may take what is transparent for black."""
    from PIL import Image

    if image.mode.startswith("I"):  # 16 bits of grey, which a conversion would clip
        image = image.point(lambda value: value / 256)
    if image.mode != (mode := "RGBA" if image.has_transparency_data else "RGB"):
        image = image.convert(mode)
    image.thumbnail((MAX_EDGE, MAX_EDGE))
    if mode == "RGB":
        return image
    return Image.alpha_composite(Image.new(mode, image.size, "white"), image).convert("RGB")


def _saved(image: "Image.Image", kind: str, **options: int) -> bytes:
    image.save(out := io.BytesIO(), kind, **options)
    return out.getvalue()


def _unpacked(file: IO[bytes]) -> Unreadable | None:
    """`zipfile` gives no more than an archive declares, whereas gzip has to be counted."""
    size = 0
    if file.read(2) == b"\x1f\x8b":
        file.seek(0)
        size = gzip.GzipFile(fileobj=file, mode="rb").seek(MAX_UNPACKED_BYTES + 1)
    elif zipfile.is_zipfile(file):
        size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
    return Unreadable("unpacks to over 1 GiB", True) if size > MAX_UNPACKED_BYTES else None


def _text(file: IO[bytes], task: Read) -> Excerpt:
    data = file.read()
    encoding = task.encoding or json.detect_encoding(data[:4])
    try:
        text, is_garbled = data.decode(encoding), False
    except UnicodeError:
        text, is_garbled = data.decode(encoding, "replace"), True
    if task.encoding:  # some, such as UTF-7, can give half of a surrogate pair
        text = text.encode(errors="replace").decode().removeprefix("\ufeff")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return Excerpt(*_passages(lambda _: text, 1, task), len(text), is_garbled)


def _pdf(file: IO[bytes], task: Read) -> Excerpt | Unreadable:
    from pypdf import PdfReader
    from pypdf.errors import FileNotDecryptedError, LimitReachedError

    def text_of(number: int) -> str:
        page = pages[number - 1]
        try:
            if (contents := page.get_contents()) and len(contents.get_data()) > MAX_PAGE_BYTES:
                raise MemoryError
            return page.extract_text().encode(errors="replace").decode()
        except (MemoryError, RecursionError, LimitReachedError):
            raise
        except Exception:  # one odd font or drawing must not cost the other pages
            return "[The text of this page cannot be read.]"

    try:
        _alarm(PAGES_SECONDS)
        pages = PdfReader(file).pages
        count = len(pages)
        return Excerpt(*_passages(text_of, count, task), count)
    except FileNotDecryptedError:
        return Unreadable("is locked with a password. Send a copy that has none")
    except (LimitReachedError, _OutOfTime):
        return BOMB
    finally:
        _alarm(0)


def _passages(
    text_of: Callable[[int], str], pages: int, task: Read
) -> tuple[list[Passage], tuple[int, int] | None]:
    passages: list[Passage] = []
    page, offset, room = task.page, task.offset, task.chars
    sought = task.find and re.compile(r"\s+".join(map(re.escape, task.find.split())), re.IGNORECASE)
    try:
        while page <= pages and room > 0:
            text = text_of(page)
            if sought and (found := sought.search(text, offset)):
                earliest = max(offset, found.start() - LEAD_CHARS)
                offset, sought = text.find("\n", earliest, found.start()) + 1 or earliest, ""
            if not sought:
                passages.append(Passage(page, offset, text[offset : offset + room]))
                if offset + room < len(text):
                    return passages, (page, offset + room)
                room -= len(passages[-1].text) + 20  # a page with no text has a heading too
            page, offset = page + 1, 0
    except _OutOfTime:
        if page == task.page:  # it would stop here each time
            passages, page = [Passage(page, 0, "[This page is too complex to read.]")], page + 1
    return passages, (page, 0) if page <= pages else None


def _alarm(seconds: float) -> None:
    def ring(*_: object) -> None:
        raise _OutOfTime

    if sys.platform != "win32":
        signal.signal(signal.SIGPROF, ring)
        signal.setitimer(signal.ITIMER_PROF, seconds)


def _perform(task: Task, file: IO[bytes]) -> Reply:
    try:
        if isinstance(task, Read):
            return _pdf(file, task) if task.is_pdf else _text(file, task)
        return _image(file, task) if isinstance(task, Scale) or task.is_image else _unpacked(file)
    except (MemoryError, RecursionError):
        return BOMB
    except ImportError as error:
        return Unreadable(f"cannot be opened, because {error.name} is not installed")
    except Exception:  # a library may raise anything at a broken file, and quote it
        return Unreadable("is damaged, and cannot be opened")


def _serve() -> None:
    """Each task is followed by its file's chunks and an empty frame. It ends with its stdin."""
    logging.disable()
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # it is lower already, or this is macOS
            resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    while asked := receive(sys.stdin.buffer):
        with SpooledTemporaryFile(MAX_HELD_BYTES) as file:
            while chunk := receive(sys.stdin.buffer):
                file.write(chunk)
            file.seek(0)
            result = _perform(msgspec.msgpack.decode(asked, type=Task), file)
        send(sys.stdout.buffer, msgspec.msgpack.encode(result))


if __name__ == "__main__":
    _serve()
