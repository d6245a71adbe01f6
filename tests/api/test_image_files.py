"""Image files as people really have them, and where the server may read them from."""

import http.server
import io
import os
import random
import struct
import subprocess
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from pictures import GEMMA3, TALL, WIDE, data_url, logprobs, question, refusal, saved
from PIL import Image, ImageOps
from serving import NIBBLE, Server, eventually

NOISE = Image.frombytes("RGBA", (45, 31), random.Random(1).randbytes(45 * 31 * 4))
PHOTO = NOISE.convert("RGB")


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media") / "open"
    folder.mkdir()
    return folder


@pytest.fixture(scope="module")
def server(media):
    flags = ["--allowed-media-domains", "127.0.0.1", "--allowed-local-media-path", str(media)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        with Server(GEMMA3, *flags) as running:
            yield running


def exif(orientation, order=">"):
    tags = Image.Exif()
    tags.endian = order
    tags[0x010F], tags[0x0112] = "A phone", orientation
    return tags


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth, colour, rows):
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + head + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


FILES = {
    "progressive JPEG": saved(PHOTO, "JPEG", progressive=True),
    "grey JPEG": saved(PHOTO.convert("L"), "JPEG"),
    "CMYK JPEG": saved(Image.frombytes("CMYK", NOISE.size, NOISE.tobytes()), "JPEG"),
    "JPEG with a second picture": saved(PHOTO, "MPO", save_all=True, append_images=[PHOTO.rotate(180)]),
    "JPEG with stray bytes": saved(PHOTO, "JPEG").replace(b"\xff\xc4", b"\0\0\xff\xc4", 1),
    **{f"JPEG turned {n}": saved(PHOTO, "JPEG", exif=exif(n, "<>"[n % 2])) for n in range(1, 9)},
    "transparent PNG": saved(NOISE),
    "grey transparent PNG": saved(NOISE.convert("LA")),
    "one-bit PNG": saved(PHOTO.convert("1")),
    "paletted PNG": saved(NOISE.quantize(16)),
    "PNG with a transparent colour": saved(PHOTO, transparency=PHOTO.getpixel((3, 3))),
    "16-bit PNG": png(9, 7, 16, 2, b"".join(b"\0" + random.Random(row).randbytes(54) for row in range(7))),
    "turned PNG": saved(PHOTO, exif=exif(6)),
    "animated PNG": saved(PHOTO, save_all=True, append_images=[PHOTO.rotate(180)]),
    "lossy WebP": saved(PHOTO, "WEBP"),
    "transparent WebP": saved(NOISE, "WEBP"),
    "turned lossless WebP": saved(NOISE, "WEBP", lossless=True, exif=exif(8)),
    "animated WebP": saved(NOISE, "WEBP", save_all=True, append_images=[NOISE.rotate(180)]),
    "interlaced GIF": saved(PHOTO, "GIF", interlace=True),
    "transparent GIF": saved(PHOTO.quantize(8), "GIF", interlace=False, transparency=2),
    "animated GIF": saved(PHOTO, "GIF", save_all=True, append_images=[PHOTO.rotate(180)], loop=0, comment="Hello"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_pixels_that_pillow_does(server, name):
    picture = ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[name]))).convert("RGBA")
    plain = Image.new("RGB", picture.size, "white")
    plain.paste(picture, mask=picture)
    assert logprobs(server, question(FILES[name])) == logprobs(server, question(saved(plain)))


def test_sixteen_bit_grey_keeps_its_shades(server):
    grey = PHOTO.convert("L")
    deep = Image.frombytes("I;16", grey.size, bytes(level for level in grey.tobytes() for _ in range(2)))
    assert logprobs(server, question(saved(deep))) == logprobs(server, question(saved(grey)))


@pytest.mark.parametrize("size", [(1, 1), (1000, 3), (1500, 1100)])
def test_resizing_is_pillows(server, size):
    picture = NOISE.convert("RGB").resize(size, Image.Resampling.NEAREST)
    resized = picture.resize((72, 72), Image.Resampling.BILINEAR)
    got, expected = (logprobs(server, question(saved(one)), 1) for one in (picture, resized))
    assert got == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF"])
def test_damage_is_a_400_and_never_worse(server, kind):
    file = saved(PHOTO, kind)
    for length in (14, len(file) // 2):
        assert "file is damaged" in refusal(server, question(file[:length]))
    chance = random.Random(kind)
    for _ in range(40):
        damaged = bytearray(file)
        damaged[chance.randrange(chance.choice([40, len(file)]))] = chance.randrange(256)
        assert server.request("/tokenize", {"messages": question(bytes(damaged))}).status in (200, 400)


@pytest.mark.parametrize(
    ("image", "reason"),
    [
        (png(20000, 20000, 1, 0, b""), "20000 by 20000 pixels, and the limits are"),
        (png(70000, 1, 1, 0, b""), "65535 on a side"),
        (b"", "empty"),
        (b"\0\0\0\x18ftypheic", "HEIC"),
        (saved(PHOTO, "BMP"), "not a JPEG, PNG, WebP or GIF"),
        ("data:image/png,abc", "must have the form"),
        ("data:image/png;base64,a*bc", "not valid base64"),
        ("photo.jpg", "must begin with"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_says_why(server, image, reason):
    assert reason in refusal(server, question(image))


def test_base64_as_clients_write_it(server):
    head, digits = data_url(WIDE).split(",")
    wrapped = "\r\n".join(digits[at : at + 76] for at in range(0, len(digits), 76))
    for form in (wrapped, digits.rstrip("=").replace("+", "-").replace("/", "_")):
        assert logprobs(server, question(f"{head.upper()},{form}")) == logprobs(server, question(WIDE))


def test_local_files_only_under_the_folder(server, media):
    (media / "a photo.png").write_bytes(WIDE.read_bytes())
    outside = media.with_name("open-not")
    outside.mkdir()
    (outside / "secret.png").write_bytes(WIDE.read_bytes())
    (media / "link.png").symlink_to(outside / "secret.png")
    assert logprobs(server, question((media / "a photo.png").as_uri())) == logprobs(server, question(WIDE))
    (media / "door").symlink_to(outside)
    os.mkfifo(media / "pipe")
    names = ["../open-not/secret.png", "%2e%2e%2fopen-not/secret.png", "link.png", "door/secret.png", "pipe", "none"]
    for path in (outside / "secret.png", media, media / "a%20photo.png%00", *(media / name for name in names)):
        assert "no such file under --allowed-local-media-path" in refusal(server, question(f"file://{path}"))


class Host(http.server.BaseHTTPRequestHandler):
    """Gives a picture, or redirects to whatever follows /to/."""

    def do_GET(self):
        self.server.asked.append(self.path)
        target = "/loop" if self.path == "/loop" else self.path.partition("/to/")[2]
        self.send_response(302 if target else 404 if self.path == "/none" else 200)
        self.send_header("Location", target)
        self.end_headers()
        if self.path == "/slow":
            self.server.may_answer.wait(60)
        try:
            self.wfile.write(bytes(65 << 20) if self.path == "/huge" else WIDE.read_bytes())
        except OSError:
            return

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as running:
        running.asked, running.may_answer = [], threading.Event()
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.may_answer.set()
        running.shutdown()


def test_urls_only_from_the_listed_domains(server, host, media):
    assert logprobs(server, question(f"{host.url}/to/{host.url}/a.png")) == logprobs(server, question(WIDE))
    unlisted = f"localhost:{host.server_port}/unlisted"
    direct = [f"http://{unlisted}", f"http://127.0.0.1@{unlisted}", f"HTTP://{unlisted}#@127.0.0.1"]
    for url in (*direct, f"{host.url}/to/http://{unlisted}", f"{host.url}/to///{unlisted}"):
        assert "localhost is not one of the server's --allowed-media-domains" in refusal(server, question(url))
    assert "/unlisted" not in host.asked
    assert "not http: or https:" in refusal(server, question(f"{host.url}/to/file://{media}/a.png"))
    assert "redirected more than" in refusal(server, question(f"{host.url}/loop"))
    assert "status 404" in refusal(server, question(f"{host.url}/none"))
    assert "larger than 64" in refusal(server, question(f"{host.url}/huge"))


def test_nothing_is_fetched_or_read_unless_allowed(host):
    with Server(GEMMA3) as server:
        assert "--allowed-media-domains" in refusal(server, question(f"{host.url}/a.png"))
        assert "--allowed-local-media-path" in refusal(server, question(WIDE.as_uri()))
    assert not host.asked


def test_run_fetches_once_what_its_user_names(host):
    def run(image, *flags):
        command = [NIBBLE, "run", GEMMA3, "--image", image, "--max-tokens", "4", "--temperature", "0", *flags]
        return subprocess.run(
            [*command, "--device", "cpu"], input="the\nnext\n", capture_output=True, text=True, timeout=120
        )

    assert run(f"{host.url}/a.png").stdout == run(WIDE).stdout != run(TALL).stdout
    assert host.asked == ["/a.png"]
    assert "/none cannot be used: its host answered with the status 404" in run(f"{host.url}/none").stderr
    assert "--allowed-media-domains" in run(f"{host.url}/b.png", "--allowed-media-domains", "localhost").stderr
    assert "/b.png" not in host.asked


@pytest.mark.parametrize("way", ["in the body", "in a large body", "in a stored response"])
def test_slow_images_hold_up_no_text(server, host, way):
    url = f"{host.url}/slow"
    respond = partial(server.client.responses.create, model="m", max_output_tokens=1)
    padding = {"padding": " " * (2 << 20) if way == "in a large body" else ""}
    ask = partial(respond, input=[{"role": "user", "content": [{"type": "input_image", "image_url": url}]}])
    if way == "in a stored response":
        host.may_answer.set()
        ask = partial(respond, input="and", previous_response_id=ask().id)
        host.may_answer.clear()
        host.asked.clear()
    with ThreadPoolExecutor(6) as pool:
        waiting = [pool.submit(ask, extra_body=padding) for _ in range(6)]
        eventually(lambda: len(host.asked) >= 4)
        assert respond(input="image", extra_body=padding).usage.input_tokens
        assert not any(reply.done() for reply in waiting)
        host.may_answer.set()
        assert all(reply.result().usage.output_tokens for reply in waiting)
