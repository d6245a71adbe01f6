"""A real browser. A page that throws, breaks its security policy or asks another host for anything fails its test."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])


@pytest.fixture
def visit(browser):
    contexts, faults = [], []

    def open_page(url, storage=None, **options):
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        contexts.append(context)
        context.set_default_timeout(60_000)
        origin = "/".join(url.split("/")[:3])
        context.route(
            lambda asked: not asked.startswith(origin), lambda route: (faults.append(route.request.url), route.abort())
        )
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page = context.new_page()
        if storage:
            page.goto(f"{origin}/version")
            page.evaluate("entries => Object.assign(localStorage, entries)", storage)
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not faults
