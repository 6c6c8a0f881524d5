"""How a model's text is shown."""

import random
import re
from threading import Event

import pytest
from playwright.sync_api import expect

from tests.page.steps import ask, button, choose, ended, replies, send

MARKDOWN = r"""# A *title*

Some **bold**, `code &amp; more`, a [link to example](https://example.org/to_(the)/example) to the end &copy; \* too.
It costs $5 or $10, and $x^2$ is a formula.

```python
print("python")  # <b>

def twice(n): return 2 * n
```

1. 1 first

2. 2 second
   - [x] x nested
   ```text
   text inside
   ```

| a | b |
|---|--:|
| 1 | 2 |

\[
a
- b
\]

> quoted
> twice

Setext
===

[twice]: https://example.org/first
[twice]: https://example.org/second

See [later][note].

One more.

And another.

[note]: https://example.org/note
"""
HOSTILE = [
    "<img src=/loaded onerror=alert(1)><script>alert(1)</script><b>bold</b>",
    "<style>body { display: none }</style><iframe src=/loaded></iframe><svg onload=alert(1)>",
    "![image](/loaded) ![image](http://127.0.0.1/loaded) ![image](data:image/png;base64,AAAA)",
    "[a](javascript:alert(1)) [b](java&#115;cript:alert(1)) [c](data:text/html,x) [d](/loaded) <javascript:alert(1)>",
    '[e](https://example.org/"onclick="alert(1) "t\\" onclick=\\"alert(1)")',
    '```"><img src=/loaded>\n</code></pre><img src=/loaded>\n```',
    r"$\href{javascript:alert(1)}{x}$ $\includegraphics{/loaded}$ $\style{background:url(/loaded)}{x}$",
    r"$$x \tag{1} \label{message}$$ $\ref{message}$",
]


def test_markdown_is_rendered_while_it_streams_and_can_be_copied(page, stand_in):
    stand_in.script = ["- one\n- **two**\n\n```python\nif a < b:", gate := Event(), "\n    pass\n```\nDone."]
    send(page, "hi")
    expect(replies(page).get_by_role("listitem")).to_have_text(["one", "two"])
    expect(page.locator("pre .hljs-keyword")).to_have_text(["if"])
    button(page, "Copy code").focus()
    gate.set()
    ended(page)
    expect(button(page, "Copy code")).to_be_focused()
    for name, expected in ("Copy code", "if a < b:\n    pass"), ("Copy reply", "".join(stand_in.script[::2])):
        button(page, name).click()
        expect(button(page, name).locator("use")).to_have_attribute("href", "#icon-done")
        assert page.evaluate("navigator.clipboard.readText()") == expected


def test_copying_works_where_a_page_has_no_clipboard_object(page, stand_in):
    page.evaluate("window.kept = navigator.clipboard; delete Navigator.prototype.clipboard")
    ask(page, "hi")
    button(page, "Copy reply").click()
    assert page.evaluate("kept.readText()") == "Hello."


def test_formulas_are_typeset_and_prices_are_not(page, stand_in):
    stand_in.script = [MARKDOWN, r"$\nonsense$"]
    ask(page, "hi")
    expect(page.locator("math")).to_have_text(["x2", "a\N{MINUS SIGN}b"])
    expect(replies(page)).to_contain_text("It costs $5 or $10, and")
    expect(page.locator(".formula code")).to_have_text(r"\nonsense")
    expect(page.get_by_role("link", name="later")).to_have_attribute("href", "https://example.org/note")


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_that_grows_is_shown_as_the_same_text_would_be_at_once(page, stand_in, newline):
    rng = random.Random(0)
    text = MARKDOWN.removesuffix("[note]: https://example.org/note\n").replace("\n", newline)
    pieces = [[rng.choice(["target", "draft"]), piece] for piece in re.findall(r"(?s).{1,3}", text)]
    script = """async pieces => {
        const {TextView} = await import("./page/text/text-view.js");
        const growing = new TextView();
        return pieces.map((_, index) => pieces.slice(0, index + 1)).filter(runs => {
            const fresh = new TextView();
            growing.show(runs, {isGrowing: true});
            fresh.show(runs, {isGrowing: false});
            return !growing.node.isEqualNode(fresh.node);
        }).map(runs => runs.map(([, text]) => text).join(""));
    }"""
    assert page.evaluate(script, pieces) == []


def test_each_word_has_the_colour_of_its_own_source(page, stand_in):
    # Each drafted word also stands in the markup just before it, where it is the target's.
    stand_in.script = [
        *("[a](https://example.org/go)", ("draft", "go"), " **b**", ("lookup", " c"), " &amp;", ("draft", "amp")),
        *("\n\n1. ", ("draft", "1"), "\n2. [x] ", ("draft", "x")),
        *("\n\n```python\n", ("prediction", "python"), "\n```\n\n| d |\n|---|\n| ", ("grammar", "e"), " |"),
    ]
    drafted = [list(step) for step in stand_in.script if not isinstance(step, str)]
    spans = replies(page).locator(".draft, .lookup, .prediction, .grammar")
    ask(page, "hi")
    for view in "", "source":
        choose(page, view=view)
        assert spans.evaluate_all("spans => spans.map(span => [span.className, span.textContent])") == drafted
    assert replies(page).text_content() == "".join(s if isinstance(s, str) else s[1] for s in stand_in.script)

    def colours():
        return set(spans.evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)"))

    light = colours()
    choose(page, theme="dark")
    assert len(light | colours()) == 8
    page.get_by_role("switch", name="Colours").uncheck()
    assert colours() == {"rgba(0, 0, 0, 0)"}


def test_text_never_runs_or_loads_anything(page, stand_in):
    fetched = []
    page.on("request", lambda request: fetched.append(request.url))
    stand_in.script = [("target", HOSTILE[0], "reasoning_content"), "\n\n".join(HOSTILE)]
    ask(page, HOSTILE[0])
    page.get_by_text("Thinking", exact=True).first.click()
    for place in ".bubble", ".thinking .text", ".column > .text p", "#conversations a":
        expect(page.locator(place).first).to_contain_text(HOSTILE[0][:55])
    assert (
        page.locator("#messages, #conversations").locator("img, script, style, iframe, b, [id], [onclick]").all() == []
    )
    links = replies(page).locator("a[href], math [href]").evaluate_all("all => all.map(a => [a.protocol, a.rel])")
    assert links == [["http:", "noopener noreferrer"], ["https:", "noopener noreferrer"]]
    assert [url for url in fetched if "loaded" in url or not url.startswith(stand_in.url)] == []


def test_text_that_is_too_deep_to_parse_is_shown_as_it_is(page, stand_in):
    stand_in.script = [">" * 20_000 + " deep"]
    ask(page, "hi")
    expect(replies(page).locator(".verbatim")).to_have_text(stand_in.script[0])


def test_thinking_is_folded_and_not_sent_back(page, stand_in):
    stand_in.script = [("draft", "Let me see.", "reasoning_content"), gate := Event(), "Yes."]
    send(page, "hi")
    expect(page.get_by_text("Thinking…")).to_be_visible()
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Thinking…").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    gate.set()
    ask(page, "more")
    assert stand_in.bodies[1]["messages"][1] == {"role": "assistant", "content": "Yes."}
