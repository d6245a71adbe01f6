"""The manual's tables, commands and links, against the program."""

import functools
import json
import os
import re
import shlex

import pytest
from checkpoints import check, messages, nibble
from serving import ROOT, TINY, Server

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These two are about the benchmarks and the tools, which have flags of their own.
USERS_PAGES = [page for page in PAGES if page.name not in ("performance.md", "contributing.md")]
NOT_OUR_FLAGS = {"--bind-to", "--gpus", "--group-add", "--install", "--flag", "--no-flag", "--no-x"}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def read(name):
    return (ROOT / "docs" / name).read_text()


def spans(text):
    return re.findall(r"`([^`]+)`", FENCE.sub("", text))


def tables(text):
    """Each is its rows of cells, with the heading first."""
    found = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)
    rows = [[re.split(r"(?<!\\)\|", line)[1:-1] for line in one.splitlines()] for one in found]
    return [[[cell.strip() for cell in row] for row in [one[0], *one[2:]]] for one in rows]


def column(page, heading):
    (cells,) = [
        [row[place] for row in rows]
        for titles, *rows in tables(read(page))
        for place, title in enumerate(titles)
        if title == heading
    ]
    return cells


def names(page, heading):
    return set(spans(" ".join(column(page, heading))))


def listed_after(words, text):
    """The choices that an error lists."""
    return set(re.search(re.escape(words) + r" ([\w-]+(?:, [\w-]+)+)", text)[1].split(", "))


@functools.cache
def commands():
    return re.findall(r"^  (\w+)  ", nibble("--help").stdout, re.MULTILINE)


@functools.cache
def flags_of(command):
    """Each one's line of help."""
    return dict(re.findall(r"^  (--[\w-]+) (.*(?:\n {8,}.*)?)", nibble(command, "--help").stdout, re.MULTILINE))


def problems_with(overrides):
    return messages(check(TINY, "--hf-overrides", json.dumps(overrides))["problems"])


def test_the_families():
    served = listed_after("It serves", problems_with({"model_type": "unheard_of"}))
    assert names("formats.md", "`model_type` in `config.json`") == served


def test_the_formats():
    def refusal(method):
        return problems_with({"quantization_config": {"quant_method": method}})

    documented = names("formats.md", "`quant_method`")
    read_formats = listed_after("one of these:", refusal("unheard_of"))
    assert read_formats <= documented
    for other_name in documented - read_formats:
        assert "names the format" not in refusal(other_name)


def test_the_devices():
    documented = names("installing.md", "`--device`")
    assert documented == set(flags_of("serve")["--device"].split("[")[0].split("|"))
    found = {name.lower() for name in re.findall(r"^(\w+): ", nibble("--version").stdout, re.MULTILINE)}
    assert documented - {"auto"} == found - {"mpi"}
    for device in documented - {"auto", "cpu"}:
        assert nibble("check", TINY, "--device", device, "--device-memory", "8G").returncode == 0
    refused = nibble("run", TINY, "Hi", "--device", "cpu", input="", env=os.environ | {"NIBBLE_CPU_ISA": "x"})
    for instructions in re.search(r"only these: ([^.]+)", refused.stderr)[1].split(", "):
        assert instructions in spans(read("command-line.md"))


def test_the_commands():
    assert {re.match(r"(?:nibble )?(\w+)", use)[1] for use in names("command-line.md", "Command")} == set(commands())


@pytest.mark.parametrize("page", USERS_PAGES, ids=lambda page: page.name)
def test_every_flag_exists(page):
    named = {flag for span in spans(page.read_text()) for flag in re.findall(r"(?<![\w-])--[a-z][\w-]*", span)}
    listed = {flag for command in commands() for flag in flags_of(command)}
    for flag in named - listed - NOT_OUR_FLAGS - {"--version"}:
        assert "is not a flag" not in nibble("serve", flag, "--help").stderr


@pytest.mark.parametrize(("page", "command"), [("command-line.md", "serve"), ("quantizing.md", "quantize")])
def test_the_defaults_are_those_of_the_help(page, command):
    compared = 0
    (table,) = [rows for titles, *rows in tables(read(page)) if titles[:2] == ["Flag", "Default"]]
    for cell, default, _ in table:
        for flag in spans(cell):
            shown = re.search(r"\(([^()]*\d[^()]*)\)$", flags_of(command).get(flag, ""))
            if shown:
                assert re.findall(r"\d+", shown[1]) == re.findall(r"\d+", default.replace(",", "")), flag
                compared += 1
    assert compared >= 3


def test_a_command_s_help_has_only_flags_that_do_something_there():
    assert {"--scheme", "--threads", "--max-model-len"} <= flags_of("quantize").keys()
    assert "--quantization" in flags_of("compare")
    for command in ["quantize", "convert", "compare"]:
        assert not {"--lora-modules", "--spec-method", "--chat-template", "--max-num-seqs"} & flags_of(command).keys()
    assert nibble("help", "convert").stdout == nibble("convert", "--help").stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_are_good_usage(page, tmp_path):
    blocks = FENCE.findall(page.read_text())
    (tmp_path / "models.yaml").write_text("".join(code for language, code in blocks if language == "yaml"))
    script = "".join(code for language, code in blocks if language in ("sh", "console"))
    for arguments in re.findall(r"(?:^|\$ |\| |build/)nibble (.*)", script, re.MULTILINE):
        result = nibble(*shlex.split(arguments, comments=True), "--help", cwd=tmp_path)
        assert result.returncode == 0, result.stderr


def test_the_variables_exist():
    sources = [file for file in (ROOT / "src").glob("*/**/*.cpp") if "bridge" not in file.parts]
    read_by_program = {name for file in sources for name in re.findall(r'"(NIBBLE_\w+)"', file.read_text())}
    assert {name.split("=")[0] for name in names("command-line.md", "Variable")} <= read_by_program


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_the_parsers(flag):
    result = nibble("run", TINY, "Hi", flag, "unheard_of", input="")
    known = set(max(re.findall(r"\w+(?:, \w+)+", result.stderr), key=len).split(", "))
    assert names("tool-calls.md", f"`{flag}`") == known - {"none"}


def test_the_routes(monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "1")
    with Server(TINY, "--enable-lora") as server:
        offered = {re.sub(r"\{.*\}", "NAME", path) for path in server.json("/openapi.json")["paths"]}
    assert {route.split()[-1] for route in names("http-api.md", "Route")} == offered


def test_the_fields_of_check():
    report = check(TINY)
    memory = report["memory"]
    (table,) = [rows for titles, *rows in tables(read("command-line.md")) if titles[0] == "`--json` field"]
    content = {field: set(spans(text)) for fields, text in table for field in spans(fields)}
    assert {field for field in content if "." not in field} == report.keys()
    assert content["memory"] == memory.keys()
    assert content["memory.stages"] == memory["stages"][0].keys()
    assert content["memory.ranks"] == memory["ranks"][0].keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`]+`", "", FENCE.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", FENCE.sub("", target.read_text()), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], path


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES[0].read_text(), re.MULTILINE)) == {
        page.name for page in PAGES[1:]
    }
