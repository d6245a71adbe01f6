"""The web page, against the real server."""

import base64
import io
import json
import re
import shutil

import pytest
from pictures import GEMMA3, TALL, WIDE, saved
from PIL import Image
from playwright.sync_api import expect
from scripted import write_scripted_model
from serving import ADAPTERS, CHECKPOINTS, POOLING, TINY, Server, eventually

TEMPLATE = "{# <think></think> #}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
CODE = 'if a < b: print("<b>' + "wide " * 20 + '")'
TABLE = "| Bits | Name |\n|--:|--|\n| 4 | nibble |"
REPLY = f"<think>Let me ponder.</think>Some **bold** text.\n\n```python\n{CODE}\n```\n\n{TABLE}"
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
LAGUNA = CHECKPOINTS / "seed-laguna-int4-int8-experts"


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    folder = write_scripted_model(tmp_path_factory.mktemp("model"), REPLY, TEMPLATE, ["<think>", "</think>"], 100_000)
    (folder / "generation_config.json").write_text('{"do_sample": false, "top_p": 0.7}')
    return folder


@pytest.fixture(scope="module")
def server(talker):
    with Server(talker) as running:
        yield running


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message", exact=True)


def sent_by(page, action):
    """The body of the request that it causes, once that has been answered."""
    with page.expect_request("**/chat/completions") as caught:
        action()
    expect(button(page, "Send")).to_be_visible()
    return caught.value.post_data_json


def ask(page, text):
    box(page).fill(text)
    return sent_by(page, button(page, "Send").click)


def turns_of(body):
    return [message["content"] if message["role"] != "assistant" else None for message in body["messages"]]


def stored(answer, version=1):
    messages = [{"role": "user", "content": "<i>Old</i>"}, {"role": "assistant", "content": answer, "model": "m"}]
    return json.dumps(
        {"version": version, "id": "1", "updated": 5, "model": "m", "system": "", "sampling": {}, "messages": messages}
    )


def test_a_reply_by_keyboard_alone(visit, server):
    page = visit(server.url)
    expect(box(page)).to_be_focused()
    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two")
    assert turns_of(sent_by(page, lambda: page.keyboard.press("Enter"))) == ["one\ntwo"]
    answer = page.get_by_role("article", name="Assistant")
    expect(answer.locator("strong")).to_have_text("bold")
    expect(answer.locator("pre")).to_have_text(CODE)
    expect(answer.locator(".hljs-keyword")).to_have_text("if")
    expect(answer.get_by_role("cell", name="4")).to_have_css("text-align", re.compile("right"))
    expect(answer).to_contain_text(re.compile(r"\d tokens/s · \d+ tokens"))
    expect(page.get_by_text("Let me ponder.")).to_be_hidden()

    for stop in [
        button(page, "Regenerate"),
        answer.get_by_label("Copy the message"),
        answer.locator("pre"),
        button(page, "Copy"),
    ]:
        page.keyboard.press("Shift+Tab")
        expect(stop).to_be_focused()
    page.keyboard.press("Enter")
    eventually(lambda: page.evaluate("navigator.clipboard.readText()") == CODE)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Let me ponder.")).to_be_visible()


def test_settings_editing_and_regenerating(visit, server):
    page = visit(server.url)
    button(page, "Settings").click()
    expect(page.get_by_label("Top p")).to_have_attribute("placeholder", "0.7")
    page.get_by_label("System prompt").fill("Be brief")
    page.get_by_label("Min p").press_sequentially("0.05")
    page.get_by_label("Top p").fill("7")
    button(page, "Done").click()
    expect(page.get_by_label("Top p")).to_be_focused()
    page.get_by_label("Top p").fill("")
    button(page, "Done").click()

    ask(page, "one")
    body = ask(page, "two")
    assert (turns_of(body), body["min_p"], "top_p" in body) == (["Be brief", "one", None, "two"], 0.05, False)
    assert sent_by(page, button(page, "Regenerate").click) == body
    button(page, "Edit").first.click()
    page.get_by_label("Edited message").fill("uno")
    assert turns_of(sent_by(page, button(page, "Send again").click)) == ["Be brief", "uno"]
    expect(page.get_by_role("article")).to_have_count(2)


@pytest.mark.parametrize("by_key", [False, True])
def test_stopping_keeps_the_words_and_frees_the_server(visit, talker, by_key):
    with Server(talker, "--override-generation-config", '{"min_new_tokens": 90000}') as endless:
        page = visit(endless.url)
        box(page).fill("go")
        box(page).press("Enter")
        expect(page.get_by_text("bold").first).to_be_visible()
        if by_key:
            box(page).blur()
            page.keyboard.press("Escape")
        else:
            button(page, "Stop").click()
        expect(page.locator(".figures")).to_contain_text("stopped")
        eventually(lambda: endless.metric("request_success_total", 'finished_reason="abort"') == 1)
        page.reload()
        expect(page.get_by_text("bold").first).to_be_visible()


def test_conversations_are_kept_and_other_versions_left_alone(visit, server):
    others = {"nibble:chat:2": stored("Later", version=2), "nibble:chat:3": "{damaged"}
    page = visit(server.url, others | {"nibble:chat:1": stored("From before")})
    other_tab = page.context.new_page()
    other_tab.goto(server.url)
    ask(page, "New")
    for tab in [other_tab, page]:
        expect(tab.get_by_role("navigation").get_by_role("listitem")).to_have_text(["New", "<i>Old</i>"])
    page.reload()
    expect(page.get_by_role("cell", name="nibble")).to_be_visible()
    page.get_by_role("link", name="Old").click()
    expect(page.get_by_text("From before")).to_be_visible()
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete <i>Old</i>").click()
    expect(other_tab.get_by_role("navigation").get_by_role("listitem")).to_have_text(["New"])
    left = page.evaluate("({...localStorage})")
    assert "nibble:chat:1" not in left and others.items() <= left.items()


def test_full_storage_is_reported(visit, server):
    page = visit(server.url)
    page.evaluate("""() => {
        for (let size = 1 << 23; size >= 1; size >>= 1)
            try { localStorage["filler" + size] = "x".repeat(size); } catch {}
    }""")
    ask(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("storage is full")


def test_a_model_s_text_never_runs_or_loads_anything(visit, server):
    elsewhere = f"{server.url}/elsewhere"
    markup = [
        "<script>window.ran = 1</script>",
        '<img src="x" onerror="window.ran = 1">',
        "a <kbd><svg onload='window.ran = 1'></kbd>",
        f'<style>body {{ background: url({elsewhere}/a) }}</style><iframe src="{elsewhere}">',
    ]
    markdown = [
        f"![chart]({elsewhere}/b.png)",
        "[one](javascript:window.ran=1) [two](data:text/html,x) [three](/metrics)",
        '```"><img src=x>\n</code><img src=x>\n```',
    ]
    page = visit(f"{server.url}/#chat/1", {"nibble:chat:1": stored("\n\n".join(markup + markdown))})
    answer = page.locator(".answer .markdown")
    for source in markup[:3]:
        expect(answer).to_contain_text(source)
    expect(answer.locator("script, img, svg, style, iframe, kbd")).to_have_count(0)
    expect(answer.get_by_role("link", name="image: chart")).to_have_attribute("rel", "noreferrer")
    addresses = answer.locator("[href]").evaluate_all("links => links.map(link => link.href)")
    assert all(address.startswith(elsewhere) for address in addresses)
    assert page.evaluate("window.ran") is None
    assert "/elsewhere" not in server.log()


def test_formulas_keep_their_source(visit, server):
    formulas = [r"\[ a_1 * b_2 * c \]", r"\(x <b> y\)", "$$p_i * q_j * r$$"]
    page = visit(f"{server.url}/#chat/1", {"nibble:chat:1": stored("So " + " and ".join(formulas))})
    expect(page.locator(".answer .markdown code")).to_have_text(formulas)


def test_markdown_nested_without_end_is_still_shown(visit, server):
    page = visit(f"{server.url}/#chat/1", {"nibble:chat:1": stored("> " * 5000 + "deep")})
    expect(page.locator(".answer")).to_contain_text("deep")


def test_errors_say_what_to_do_and_lose_nothing(visit, talker):
    with Server(talker, "--max-model-len", "200") as small:
        page = visit(small.url)
        ask(page, "x1 " * 300)
        expect(page.get_by_role("alert")).to_contain_text(re.compile("maximum context length is 200.*start a new chat"))
        page.get_by_role("link", name="New chat").click()
        ask(page, "short")
    button(page, "Regenerate").click()
    expect(page.get_by_role("alert")).to_contain_text("Check that nibble is still running")
    expect(page.get_by_role("cell", name="nibble")).to_be_visible()
    page.get_by_role("link", name="Status").click()
    expect(page.get_by_role("alert")).to_contain_text("The plots have stopped")


@pytest.mark.parametrize("path", ["/llm", "/llm/"])
def test_the_key_under_a_root_path(visit, talker, path):
    with Server(talker, "--api-key", "clé", "--root-path", "/llm", "--served-model-name", "hidden-name") as guarded:
        assert guarded.request("/plan").status == 401
        page = visit(guarded.url + path)
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("does not accept that key")
        assert "hidden-name" not in page.content()
        page.get_by_label("API key").fill("clé")
        page.keyboard.press("Enter")
        ask(page, "A secret")
        eventually(lambda: "POST /llm/v1/chat/completions 200" in guarded.log())
        page.reload()
        button(page, "Forget the API key").click()
        expect(page.get_by_label("API key", exact=True)).to_be_visible()
        assert "hidden-name" not in page.content() and "A secret" not in page.content()


def test_adapters_are_listed_under_their_base_and_answer_for_themselves(visit, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    adapter = ADAPTERS / "qwen3-gptq-all-linear"
    flags = ["--lora-modules", f"tuned={adapter}", "--chat-template", TEMPLATE]
    flags += ["--override-generation-config", '{"max_new_tokens": 24, "temperature": 0}']
    with Server(CHECKPOINTS / "gptq-v2-asym", *flags) as adapted:
        page = visit(adapted.url)
        picker = page.get_by_role("combobox", name="Model")
        adapters = picker.locator("optgroup[label='Adapters of m'] option")
        expect(picker.get_by_role("option")).to_have_text(["m", "tuned"])
        expect(adapters).to_have_text(["tuned"])
        answer = page.get_by_role("article", name="Assistant")
        assert ask(page, "Hello")["model"] == "m"
        plain = answer.locator(".markdown").inner_text()
        picker.select_option("tuned")
        expect(page.get_by_text("adapter of m")).to_be_visible()
        expect(answer.locator(".figures")).to_contain_text("m · ")
        assert sent_by(page, button(page, "Regenerate").click)["model"] == "tuned"
        assert answer.locator(".markdown").inner_text() != plain
        page.reload()
        expect(picker).to_have_value("tuned")

        assert adapted.request("/v1/load_lora_adapter", {"lora_name": "late", "lora_path": str(adapter)}).status == 200
        assert adapted.request("/v1/unload_lora_adapter", {"lora_name": "tuned"}).status == 200
        page.evaluate("dispatchEvent(new Event('focus'))")
        expect(adapters).to_have_text(["late"])
        expect(picker).to_have_value("m")
        picker.select_option("late")
        page.get_by_role("link", name="Status").click()
        expect(page.get_by_role("heading", level=1)).to_have_text("m")


def test_several_models_and_their_status(visit, talker, tmp_path):
    drafting = {
        "speculative-config": {"method": "ngram", "num_speculative_tokens": 2, "enable_adaptive_verification": False}
    }
    models = [
        {"model": str(POOLING / "bert-mean"), "served-model-name": "embedder"},
        {"model": str(talker), "served-model-name": 'a "<b>', "max-model-len": 2000} | drafting,
        {"model": str(LAGUNA), "served-model-name": "laguna", "chat-template": TEMPLATE, "tensor-parallel-size": 2},
    ]
    (tmp_path / "models.yaml").write_text(
        json.dumps({"models": models, "override-generation-config.max_new_tokens": 200})
    )
    with Server(None, "--config", str(tmp_path / "models.yaml")) as several:
        page = visit(several.url)
        picker = page.get_by_role("combobox", name="Model")
        expect(picker.get_by_role("option")).to_have_text(["embedder", 'a "<b>', "laguna"])
        expect(picker.get_by_role("option", name="embedder")).to_be_disabled()
        assert ask(page, "Hello")["model"] == 'a "<b>'
        picker.select_option("laguna")
        assert sent_by(page, button(page, "Regenerate").click)["model"] == "laguna"

        page.get_by_role("link", name="Status").click()
        plan = several.json("/plan")["models"][2]
        cells = page.locator(".precision .grid > i")
        expect(cells).to_have_count(len(plan["matrices"]))
        colours = cells.evaluate_all("cells => cells.map(cell => cell.style.background)")
        pairs = {(matrix["precision"], colour) for matrix, colour in zip(plan["matrices"], colours, strict=True)}
        assert len(pairs) == len(set(colours)) == len(dict(pairs))
        assert {4, 8, 16} <= {matrix["bits"] for matrix in plan["matrices"]}
        cells.nth([matrix["bits"] for matrix in plan["matrices"]].index(8)).hover()
        expect(page.get_by_role("region", name="Precision")).to_contain_text(
            re.compile(r"Layer \d+, experts\.\w+: int8")
        )
        expect(page.get_by_role("region", name="Memory")).to_contain_text("Rank 1")

        # Only the model that is shown has drafts, and only they change while it is watched.
        picker.select_option('a "<b>')
        accepted = page.get_by_role("figure", name="Drafts").locator("dd")

        def repeat_itself():
            body = {"model": 'a "<b>', "prompt": f"{REPLY}{REPLY[:30]}", "max_tokens": 200, "ignore_eos": True}
            assert several.request("/v1/completions", body).status == 200
            return accepted.inner_text().endswith("%")

        eventually(repeat_itself)
        expect(page.get_by_role("figure", name="Time to first token").locator("dd")).to_have_text(re.compile(r"\d m?s"))


def test_the_status_of_stages_and_replicas(visit):
    with Server(LAGUNA, "--chat-template", TEMPLATE, "-pp", "2", "-dp", "2") as split:
        prompt = list(range(1, 130))
        split.complete([1])
        split.complete(prompt)  # the second replica's turn, and it keeps this prompt from now on
        page = visit(split.url)
        page.get_by_role("link", name="Status").click()
        expect(page.get_by_role("region", name="Memory")).to_contain_text(re.compile("each of 2 replicas.*Stage 1"))
        first_token = page.get_by_role("figure", name="Time to first token").locator("dd")
        eventually(lambda: split.complete(prompt) and re.search(r"\d m?s", first_token.inner_text()))
        assert split.metric("request_success_total", 'engine="0"') == 1


def test_a_phone_in_light_and_dark(visit, server):
    page = visit(server.url, color_scheme="dark", **PHONE)

    def is_dark():
        return (
            int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.documentElement).backgroundColor"))[0])
            < 128
        )

    def fits():
        return page.locator(".scroller").evaluate("list => list.scrollWidth <= innerWidth && innerWidth === 360")

    ask(page, "w" * 200)
    assert is_dark() and fits()
    expect(page.get_by_role("navigation")).to_be_hidden()
    button(page, "Menu").tap()
    button(page, "Switch between light and dark").tap()
    page.get_by_role("link", name="Status").tap()
    expect(page.get_by_role("navigation")).to_be_hidden()
    page.reload()
    expect(page.get_by_role("region", name="Precision")).to_be_visible()
    assert not is_dark() and fits()


def test_a_model_without_a_template_says_so(visit, tmp_path):
    for name in ["config.json", "model.safetensors", "tokenizer.json"]:
        shutil.copy(TINY / name, tmp_path)
    with Server(tmp_path) as base:
        expect(visit(base.url).get_by_text("--chat-template")).to_be_visible()


def test_a_flag_turns_the_page_off(server):
    assert server.request("/").headers["Content-Security-Policy"] == "frame-ancestors 'none'"
    with Server(TINY, "--disable-web-page") as plain:
        assert plain.request("/").status == 404
        assert "/" not in plain.json("/openapi.json")["paths"]


def test_images_go_with_a_question_and_stay_with_it(visit, server):
    expect(button(visit(server.url), "Add images")).to_have_count(0)
    with Server(GEMMA3, "--override-generation-config", '{"max_new_tokens": 3}') as seer:
        page = visit(seer.url)
        with page.expect_file_chooser() as chooser:
            button(page, "Add images").click()
        chooser.value.set_files([TALL, GEMMA3 / "config.json", WIDE])
        expect(page.get_by_role("alert")).to_contain_text("config.json is not an image")
        expect(page.get_by_role("img")).to_have_count(2)
        expect(box(page)).to_be_focused()
        button(page, "Remove image 1").click()
        image, text = ask(page, "the next")["messages"][0]["content"]
        sent = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].split(",")[1])))
        assert (sent.size, text["text"]) == (Image.open(WIDE).size, "the next")
        expect(page.get_by_role("article", name="Assistant")).to_contain_text("3 tokens")
        page.reload()
        expect(page.get_by_role("article", name="You").get_by_role("img")).to_be_visible()
        assert ask(page, "and")["messages"][0]["content"][0] == image


def give(page, event, file, target):
    """As a paste or a drop does. Says whether the page kept the browser from its own way with the file."""
    return page.locator(target).evaluate(
        """(target, [type, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], "picture.png", { type: "image/png" }));
            const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
            return !target.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
        }""",
        [event, list(file)],
    )


def test_images_are_pasted_dropped_and_edited_away(visit, talker, tmp_path):
    models = [
        {"model": str(GEMMA3), "served-model-name": "seer", "override-generation-config.max_new_tokens": 3},
        {"model": str(talker), "served-model-name": "blind", "max-model-len": 2000},
    ]
    (tmp_path / "models.yaml").write_text(json.dumps({"models": models}))
    with Server(None, "--config", str(tmp_path / "models.yaml")) as both:
        page = visit(both.url, **PHONE)
        expect(page.get_by_text(re.compile(r"parameters · [\d,]+ tokens of context · sees images"))).to_be_visible()
        eventually(lambda: give(page, "paste", WIDE.read_bytes(), "textarea"))
        expect(page.get_by_role("img")).to_have_count(1)
        assert give(page, "drop", saved(Image.new("RGB", (4000, 1000), "teal")), ".welcome")
        expect(page.get_by_role("img")).to_have_count(2)
        _, large = ask(page, "")["messages"][0]["content"]
        assert Image.open(io.BytesIO(base64.b64decode(large["image_url"]["url"].split(",")[1]))).size == (2560, 640)
        assert page.locator(".scroller").evaluate("list => list.scrollWidth <= 360")

        button(page, "Edit").tap()
        button(page, "Remove image 1").tap()
        assert sent_by(page, button(page, "Send again").tap)["messages"][0]["content"] == [large]

        page.get_by_role("combobox", name="Model").select_option("blind")
        sent_by(page, button(page, "Regenerate").tap)
        expect(page.get_by_role("alert")).to_contain_text(re.compile("takes text only.*Edit a message to remove"))
        button(page, "Edit").tap()
        button(page, "Remove image 1").tap()
        expect(button(page, "Send again")).to_be_disabled()
        page.get_by_label("Edited message").fill("words")
        assert turns_of(sent_by(page, button(page, "Send again").tap)) == ["words"]
        expect(page.get_by_role("cell", name="nibble")).to_be_visible()
        assert give(page, "drop", WIDE.read_bytes(), ".messages")
        expect(page.get_by_role("alert")).to_contain_text("takes no images")
