"""The page in headless Chromium. Set REDLITE_SCREENSHOTS to a folder to keep pictures of it."""

import base64
import contextlib
import io
import itertools
import json
import os
import re
import shutil
import time

import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import CHAT, png, scripted, serve, started, user, wait_for
from tools import REDLITE

MARKDOWN = """<think>\nA list and some code will do.\n</think>\n
## Reading a file

Use **`read_to_string`** for *small* files; see [the manual](https://example.org/fs).

1. Open the file
   - it may be missing
2. Read it

```rust
let text = std::fs::read_to_string(path)?; // Vec<u8> & more
```

| Call | Gives |
|---|---|
| `read` | bytes |

> Large files want a `BufReader`, not snake_case_names."""
HTML = """<script>window.ran = 1</script><img src=x onerror="window.ran = 1"> <b>bold</b>
[link](javascript:window.ran=1) ![picture](https://example.org/x.png)

```"><svg onload="window.ran=1">
</code></pre><iframe src="/"></iframe>
```
$\\text{<img src=x>}$ $$\\begin{equation}x\\label{input}\\end{equation}$$"""
LITERAL = r"x**2 + y**2, 2*3*4 and C:\a\.b cost $5 or $10: https://example.org/a_(b)"
FORMULAS = rf"""{LITERAL}

    if a:
        b *= 2

With \(a \ne 0\):
\[
x = \frac{{-b \pm \sqrt{{b^2 - 4ac}}}}{{2a}}
\]
$$\begin{{aligned}} \sum_{{i=1}}^n i &= \frac{{n(n+1)}}2 \\ A &= \begin{{pmatrix}} 1 & 2 \\ 3 & 4 \end{{pmatrix}}
\end{{aligned}}$$"""
CODE = "\n".join(f"let x{line} = a * b * {line};" for line in range(200))
SCRIPT = [
    ("Hello", "Hi there"),
    ("Bye", "So long"),
    ("file", MARKDOWN),
    ("markup", HTML),
    ("formulas", FORMULAS),
    ("Count", "\n\n".join(map(str, range(3000)))),
    ("program", f"```rust\n{CODE}\n```\n\nThat is *all*."),
]
DONE = "prompt tokens reused"


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def server(twin):
    with scripted(twin(), SCRIPT) as server:
        yield server


@pytest.fixture
def tabs(browser):
    """Tabs that share their storage. It fails a test whose page throws, or asks for anything outside the server."""
    tabs, faults = browser.new_context(viewport={"width": 1360, "height": 860}), []
    tabs.on("weberror", lambda fault: faults.append(fault.error))
    tabs.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    tabs.on("dialog", lambda dialog: dialog.accept("Renamed"))
    tabs.route(
        re.compile(r"^http(?!://127\.0\.0\.1:)"), lambda route: faults.append(route.request.url) or route.abort()
    )
    expect.set_options(timeout=60_000)
    yield tabs
    tabs.close()
    assert not faults


@pytest.fixture
def page(tabs):
    return tabs.new_page()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator("article.assistant").last


def ask(page, text):
    answer = say(page, text)
    expect(answer).to_contain_text(DONE)
    return answer


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def texts(page):
    return page.locator(".bubble, .text")


def sent_by(page, action):
    """The texts that the model is asked to go on from."""
    with page.expect_request(f"**{CHAT}") as request:
        action()
    return [message["content"] for message in request.value.post_data_json["messages"]]


def set_up(page, label, value):
    press(page, "Settings")
    page.get_by_label(label).fill(value)
    press(page, "Done")


def download(page, name):
    with page.expect_download() as file:
        press(page, name)
    return file.value.path()


def picture(page, name):
    if folder := os.environ.get("REDLITE_SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def test_markdown_is_rendered_and_html_stays_text(page, server):
    page.goto(server.url)
    picture(page, "empty")
    answer = ask(page, "How do I read a file?")
    shown = {
        "h4": "Reading a file",
        "strong code": "read_to_string",
        "em": "small",
        "ol ul li": "it may be missing",
        "figcaption span": "rust",
        "pre": "let text = std::fs::read_to_string(path)?; // Vec<u8> & more",
        "td:last-child": "bytes",
        "blockquote p": "Large files want a BufReader, not snake_case_names.",
        "details div": "A list and some code will do.",
        "a[href='https://example.org/fs']": "the manual",
    }
    assert {selector: answer.locator(selector).text_content() for selector in shown} == shown
    picture(page, "markdown")

    answer = ask(page, "Some formulas")
    assert answer.locator(".text p").first.text_content() == LITERAL
    assert answer.locator("a").get_attribute("href") == "https://example.org/a_(b)"
    assert answer.locator("pre").text_content() == "if a:\n    b *= 2"
    assert [answer.locator(tag).count() for tag in ("math", "mfrac", "msqrt", "mtable")] == [3, 2, 1, 2]
    picture(page, "formulas")

    answer = ask(page, "<i>Some</i> markup <img src=x onerror='window.ran = 1'>")
    expect(answer).to_contain_text("<script>window.ran = 1</script>")
    assert page.locator("#turns :is(script, img, svg, iframe, b, i, [id], [href^=javascript])").count() == 0
    assert page.evaluate("window.ran") is None


def test_everything_is_in_reach_on_a_phone(page, server):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(server.url)
    for text in ("A file", "markup", "formulas"):
        ask(page, text)
    wide = "[document.documentElement, ...document.querySelectorAll('#scroller, :popover-open, dialog')]"
    fits = f"{wide}.every((node) => node.scrollWidth <= node.clientWidth)"
    assert page.evaluate(fits)
    picture(page, "phone")
    for name, part, close in [
        ("Server", "#speed", "Close"),
        ("Chats", "#list a", "Close"),
        ("Settings", "dialog", "Done"),
    ]:
        expect(page.locator(part)).to_be_hidden()
        press(page, name)
        expect(page.locator(part)).to_be_in_viewport()
        assert page.evaluate(fits)
        picture(page, f"phone-{name.lower()}")
        press(page, close)


def test_conversations_drafts_and_settings_last(tabs, page, server):
    page.goto(server.url)
    set_up(page, "System prompt", "Be brief")
    ask(page, "Hello")
    page.get_by_label("Message").fill("half a thought")
    page.reload()
    expect(texts(page)).to_have_text(["Hello", "Hi there"])
    expect(page.get_by_label("Message")).to_have_value("half a thought")
    press(page, "New chat")
    expect(page.locator("article")).to_have_count(0)
    page.get_by_label("Message").fill("another")
    page.close(run_before_unload=True)

    page = tabs.new_page()
    page.goto(server.url)
    expect(page.locator("#list a")).to_have_text(["Draft: another", "Hello"])
    page.get_by_role("link", name="Hello").click()
    expect(page.get_by_label("Message")).to_have_value("half a thought")
    assert sent_by(page, lambda: ask(page, "Bye")) == ["Be brief", "Hello", "Hi there", "Bye"]

    press(page, "Rename")
    expect(page.locator("#list a").first).to_have_text("Renamed")
    assert download(page, "Export").read_text().startswith("# Renamed\n\n## You\n\nHello\n\n## scripted\n\nHi there\n")
    exported = download(page, "Export all")
    press(page.locator("#list"), "Delete")
    expect(page.locator("article")).to_have_count(0)
    page.reload()
    expect(page.locator("#list a")).to_have_text(["Draft: another"])

    newer = json.dumps(json.loads(exported.read_text()) | {"format": 2}).encode()
    page.locator("#file").set_input_files({"name": "newer.json", "mimeType": "application/json", "buffer": newer})
    expect(page.locator("#notices")).to_contain_text("it has format 2")
    page.locator("#file").set_input_files(exported)
    expect(page.locator("#list a")).to_have_text(["Renamed", "Draft: another"])
    page.get_by_role("link", name="Renamed").click()
    expect(texts(page)).to_have_text(["Hello", "Hi there", "Bye", "So long"])


def test_editing_keeps_what_was_there(page, server):
    page.goto(server.url)
    ask(page, "Hello")
    first = page.locator("article.user").first
    press(first, "Edit")
    page.get_by_label("New text").first.fill("Bye")
    page.reload()
    assert sent_by(page, lambda: press(first, "Send")) == ["Bye"]
    expect(page.locator("article.assistant")).to_contain_text(re.compile(f"So long.*{DONE}.*2/2"))
    for turn in page.locator("article").all():
        press(turn, "Earlier version")
    assert sent_by(page, lambda: ask(page, "Bye now")) == ["Hello", "Hi there", "Bye now"]

    press(first, "Edit")
    page.get_by_label("New text").first.fill("Bye at once")
    press(first, "Send in a branch")
    expect(texts(page)).to_have_text(["Bye at once", "So long"])
    page.get_by_role("link", name="Hello", exact=True).click()
    expect(texts(page)).to_have_text(["Hello", "Hi there", "Bye now", "So long"])
    press(page.locator("article.assistant").first, "Delete")
    assert sent_by(page, lambda: press(page, "Regenerate")) == ["Hello\n\nBye now"]


def test_two_tabs_lose_nothing(tabs, page, server):
    page.goto(server.url)
    ask(page, "Hello")
    other = tabs.new_page()
    other.goto(page.url)
    ask(other, "Bye")
    expect(texts(page)).to_have_text(["Hello", "Hi there", "Bye", "So long"])

    # A tab that was asleep has not heard of the other's change.
    other.add_init_script("window.BroadcastChannel = class { postMessage() {} }")
    other.reload()
    expect(texts(other)).to_have_count(4)
    ask(page, "Hello from the first")
    ask(other, "Hello from the second")
    expect(other.locator("#notices")).to_contain_text("Both are kept")
    for tab, last in [(page, "first"), (other, "second")]:
        tab.reload()
        expect(tab.locator(".bubble")).to_have_text(["Hello", "Bye", f"Hello from the {last}"])
        expect(tab.locator("#list a")).to_have_count(2)


def test_a_full_store_loses_nothing(tabs, page, server):
    devtools = tabs.new_cdp_session(page)
    devtools.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    page.goto(server.url)
    ask(page, "Hello")
    for _ in range(2):
        expect(page.locator("#notices")).to_contain_text("storage is full")
        expect(texts(page)).to_have_text(["Hello", "Hi there"])
        assert "Hi there" in download(page, "Export").read_text()
        page.reload()
    # Chromium notices a new quota only after half a minute, so the reserve moves to a profile that has room.
    with tabs.browser.new_context(storage_state=tabs.storage_state()) as roomy:
        later = roomy.new_page()
        later.goto(page.url)
        later.wait_for_function("() => localStorage.length === 0")
        later.reload()
        expect(texts(later)).to_have_text(["Hello", "Hi there"])


def test_a_full_context_loses_nothing_and_stops_nothing(page, twin):
    with serve(twin(), "--context", 256) as server:
        page.goto(server.url)
        set_up(page, "Longest answer", "2")
        page.get_by_label("Message").fill("1" * 300)
        expect(page.locator("#fill.full")).to_contain_text(re.compile(r"3\d\d of 256 tokens"))
        page.keyboard.press("Enter")
        expect(page.locator(".error:visible")).to_contain_text("the context holds 256, so it was left out")
        picture(page, "too-long")
        assert sent_by(page, lambda: ask(page, "short")) == ["short"]
        for digit in "234":
            answer = ask(page, digit * 100)
        expect(answer).to_contain_text("the oldest turns were left out")
        expect(page.locator(".bubble")).to_have_count(5)
        expect(page.locator("article.user:not(.left-out)")).to_contain_text("4" * 100)
        expect(page.locator("#fill")).to_contain_text(re.compile(r"1\d\d of 256 tokens"))
        picture(page, "full-context")


def test_a_server_that_stops_takes_no_answer_with_it(page, twin):
    with scripted(twin(), SCRIPT) as server:
        page.goto(server.url)
        answer = say(page, "Count")
        expect(answer.locator(".text")).to_contain_text("10")
    expect(answer).to_contain_text("The connection closed before the answer ended. Check that")
    received = "".join(answer.locator(".text").text_content().split())
    press(page, "Regenerate")
    expect(answer).to_contain_text("The server cannot be reached. Check that")
    assert received == "".join(answer.locator(".text").text_content().split())
    expect(page.locator("#activity")).to_have_text("No connection")


def test_stop_regenerate_and_reload_while_an_answer_streams(page, server):
    page.goto(server.url)
    cancelled = server.metric("requests_cancelled_total")
    page.get_by_label("Message").fill("Count")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    answer = page.locator("article.assistant")
    for stops in (1, 2):
        expect(answer).to_contain_text("Writing")
        expect(page.locator("#speed")).not_to_have_text("–")
        press(page, "Stop")
        expect(answer).to_contain_text("Stopped")
        wait_for("a cancellation", lambda stops=stops: server.metric("requests_cancelled_total") == cancelled + stops)
        assert page.locator("article").count() == 2 and answer.locator(".text").text_content().startswith("0")
        press(page, "Regenerate")
    expect(answer).to_contain_text("Writing")
    expect(answer.locator(".text")).to_contain_text("100")
    page.evaluate(
        """addEventListener("pagehide", () => sessionStorage.seen = document.querySelector(".text").textContent)"""
    )
    page.reload()
    expect(answer).to_contain_text("3/3")
    expect(answer.locator(".text")).to_contain_text("".join(page.evaluate("sessionStorage.seen").split()))
    expect(answer).to_contain_text("Unfinished")
    expect(answer.locator(".error")).to_be_hidden()
    expect(page.locator("#list a")).to_have_count(1)


def test_a_long_answer_can_be_read_and_copied_as_it_streams(tabs, page, server):
    tabs.grant_permissions(["clipboard-read", "clipboard-write"])
    # As over plain HTTP from another device.
    page.add_init_script("window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard")
    sent = []
    page.on("request", lambda request: request.url.endswith("/markdown") and sent.append(len(request.post_data)))
    page.goto(server.url)
    answer = say(page, "A program")
    expect(answer).to_contain_text("x3 ")
    answer.locator("figure button").click(delay=300)
    copied = page.evaluate("clipboard.readText()")
    assert "x3 " in copied and CODE.startswith(copied)

    view = page.locator("#scroller")
    view.evaluate("(view) => view.scrollTo(0, 1e6)")
    page.wait_for_function("() => document.getElementById('scroller').scrollTop > 100")
    top = view.evaluate("(view) => (view.scrollTop -= 10, view.scrollTop)")
    expect(answer).to_contain_text(DONE)
    assert view.evaluate("(view) => view.scrollTop") == top
    assert (answer.locator("pre").text_content(), answer.locator("em").text_content()) == (CODE, "all")
    long = [size for size in sent[:-1] if size > 2100]
    assert long and all(after > 1.015 * before for before, after in itertools.pairwise(long))

    sent.clear()
    expect(say(page, "Count")).to_contain_text("300")
    assert sum(sent) < 3 * len(page.locator(".text").last.inner_text())


def test_the_wait_in_the_queue_counts(page, server):
    page.goto(server.url)
    with contextlib.ExitStack() as others:
        for _ in range(4):
            others.enter_context(server.open(CHAT, {"messages": [user("Count")], "stream": True}))
        answer = say(page, "Hello")
        expect(page.locator("#activity")).to_have_text("4 running, 1 waiting")
        time.sleep(1)
    expect(answer).to_contain_text(DONE)
    assert float(re.findall(r"first after (\S+) s", answer.text_content())[0]) >= 1


def test_the_panel_shows_what_is_held_behind_a_key(page, twin):
    with serve(twin(), "--api-key", "key", "--memory", "700MiB", "--cache-mib", 2) as server:
        page.emulate_media(color_scheme="dark")
        page.goto(server.url)
        answer = say(page, "A long prompt. " * 100)
        expect(page.get_by_label("API key")).to_be_focused()
        expect(page.locator("dialog")).to_contain_text("The server needs an API key")
        page.keyboard.type("key")
        page.get_by_label("Longest answer").fill("20")
        picture(page, "settings")
        press(page, "Done")
        press(page, "Regenerate")
        expect(answer).to_contain_text(DONE)
        assert "key" not in page.evaluate("Object.values(localStorage)")
        expect(page.locator("#activity")).to_have_text("Idle")
        expect(page.locator("#shape")).to_have_text("4 layers × 16")
        expect(page.locator("#advice")).to_contain_text("2 MiB more (a larger --cache-mib), all would fit")

        def shows_what_is_resident():
            total, budget, *parts = map(int, re.findall(r"(\d+) MiB", page.locator("#plans").inner_text()))
            assert budget == 700 and abs(sum(parts) - total) <= 3 and total <= budget
            return total == pytest.approx(server.memory("RssAnon") >> 20, abs=4)

        # The page shows an earlier reading, and the figure may have moved since.
        wait_for("the process's memory in the panel", shows_what_is_resident, 30)
        cached = int(page.locator("#cached").text_content().split()[0])
        colours = """(offset) => {
            const map = document.getElementById("map"), counts = {};
            for (let cell = 0; cell < 4 * 16; cell++) {
                const at = [(cell % 16 + offset) * map.width / 16, ((cell >> 4) + offset) * map.height / 4];
                const colour = map.getContext("2d").getImageData(...at, 1, 1).data.join();
                counts[colour] = (counts[colour] ?? 0) + 1;
            }
            return counts;
        }"""
        assert page.evaluate(colours, 0.48)["255,90,95,255"] == 4 * 4
        assert page.evaluate(colours, 0.15)["79,100,132,255"] == cached
        picture(page, "dark")


def test_a_model_that_fits_has_no_misses_to_show(page, twin):
    with serve(twin()) as server:
        page.goto(server.url)
        expect(page.locator("#hit-rate")).to_have_text("All cached")
        expect(page.locator("#advice")).to_contain_text("All experts fit")


def test_one_of_several_models_is_picked_and_loaded_again(page, twin, tmp_path):
    second = tmp_path / "second.gguf"
    shutil.copy(twin(), second)
    with started(REDLITE, "serve", twin(), second, "--port", 0, "--backend", "cpu", "--idle-unload", 2) as server:
        page.goto(server.url)
        set_up(page, "Longest answer", "2")
        picker = page.get_by_label("Model", exact=True)
        picker.select_option("second")
        expect(ask(page, "Hello").locator(".note")).to_contain_text("second · 2 tokens")
        expect(page.locator("#activity")).to_have_text("Unloaded until the next message")
        page.reload()
        expect(picker).to_have_value("second")
        expect(page.locator("#fill")).to_contain_text("tokens")
        picture(page, "models")
        assert server.json("/status/second")["state"] == "unloaded"
        expect(ask(page, "Again").locator(".note")).to_contain_text("second · 2 tokens")


GIVE = """async ([kind, name, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: transfer, dataTransfer: transfer };
  document.getElementById("input").dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


def give(page, kind, name, data):
    page.evaluate(GIVE, [kind, name, base64.b64encode(data).decode()])


def test_pictures_are_pasted_or_dropped_and_kept(page, server):
    page.goto(server.url)
    expect(page.get_by_role("button", name="Picture", exact=True)).to_be_visible()
    attached, small, large = page.locator("#attached img"), png(64, 48), io.BytesIO()
    Image.new("L", (2400, 2000)).save(large, "PNG")
    large.write(bytes(2 << 20))
    give(page, "drop", "notes.txt", b"text")
    expect(page.locator("#notices")).to_contain_text("notes.txt is not a picture")
    for count, (kind, data) in enumerate([("paste", small), ("paste", small), ("drop", large.getvalue())], 1):
        give(page, kind, "a.png", data)
        expect(attached).to_have_count(count)
    page.get_by_label("Remove this picture").first.click()
    expect(page.locator("#list")).to_contain_text("Draft: a picture")
    page.reload()
    expect(attached).to_have_count(2)
    picture(page, "attached")

    [[first, second, text]] = sent_by(page, lambda: ask(page, "Hello"))
    assert first["image_url"]["url"] == f"data:image/png;base64,{base64.b64encode(small).decode()}"
    assert Image.open(io.BytesIO(base64.b64decode(second["image_url"]["url"].split(",")[1]))).size == (2244, 1870)
    assert text["text"] == "Hello" and attached.count() == 0
    page.reload()
    expect(page.locator("article.user img")).to_have_count(2)
    assert (
        page.locator("article.user img").first.evaluate("async (img) => (await img.decode(), img.naturalWidth)") == 64
    )
    picture(page, "pictures")
    assert download(page, "Export all").read_text().count("data:image/") == 2
