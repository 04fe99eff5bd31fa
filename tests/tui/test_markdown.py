import re
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console
from rich.style import Style

from strata_cli.tui.look import Look
from strata_cli.tui.markdown import streaming
from strata_cli.tui.markdown.parser import parse
from strata_cli.tui.markdown.streaming import StreamedMarkdown

CONSOLE = Console(color_system="truecolor")

# Each @ becomes a word of letters that no markup and no decoration has.
LETTERS = "абвгд漢字😀"
INLINES = [
    *("@", "@ @", "**@**", "*@*", "__@__", "~~@~~", "`@`", "`@|@`", "@\\", "\\@", "@\t@", " " * 30 + "@"),
    *("[@](@)", '[@](http://@/@ "@")', "[@][@]", "[^@]", "<http://@.com/@>", "[@](javascript:@)", "[](@)"),
    *("![@](@/@ '@')", "[![@](@)](@)", "![[@](@)](@)", "<b title='@'>@</b>", "<!-- @ -->", "[" * 60 + "@"),
]
LINES = [
    *("", "{}", "{} {}  ", "# {}", "### {} ##", "---", "===", "    {}", "```", "~~~", "<div>", "<script>@</script>"),
    *("```@ @", "```python @", "```raw", "```console", "[@]: http://@ '@'", "[^@]: {}", "| {} | {} | {} |", "{} | {}"),
    *("| {} | {} |\n|--:|:-:|", "| {} |\n|---|\n| {} | {} |", "|@" * 12 + "\n" + "|-" * 12 + "\n" + "|@" * 13),
]
PREFIXES = ["", "", "", "> ", "- ", "  ", "1. ", "   - ", "123456789) ", "> " * 60, "- " * 30]


@st.composite
def replies(draw):
    lines = []
    for _ in range(draw(st.integers(1, 6))):
        prefix, line = draw(st.sampled_from(PREFIXES)), draw(st.sampled_from(LINES))
        line = re.sub("{}", lambda _: draw(st.sampled_from(INLINES)), line)
        lines.append(prefix + line.replace("\n", "\n" + prefix.replace("-", " ")))
    words = st.builds(str.__mul__, st.sampled_from(LETTERS), st.sampled_from([1, 2, 7, 45]))
    return re.sub("@", lambda _: draw(words), "\n".join(lines))


def look(width):
    return Look(width, True, Style(color="blue"), Style(dim=True), Style(), Style(), Style(), CONSOLE)


def shown(text, width=60):
    return ["".join(segment.text for segment in line) for line in StreamedMarkdown().lines(text, look(width))]


def letters(text):
    return Counter(character for character in text if character in LETTERS)


@given(replies(), st.sampled_from([12, 13, 25, 76, 200]))
def test_all_of_a_reply_is_shown_within_the_width(text, width):
    lines = shown(text, width)
    assert not letters(text) - letters("".join(lines))
    assert all(cell_len(line) <= width for line in lines)


@settings(max_examples=60)
@given(replies(), st.randoms())
def test_a_reply_looks_the_same_however_it_arrived(text, random):
    streamed = StreamedMarkdown()
    for end in sorted(random.choices(range(len(text) + 1), k=6)):
        streamed.lines(text[:end], look(40))
    assert streamed.lines(text, look(40)) == StreamedMarkdown().lines(text, look(40))


@pytest.mark.parametrize(
    "text",
    [
        "[1]: https://example.com/a\n[2]: https://example.com/b 'Title'",
        "See [the docs][1] and this[^2].",
        "Edit __init__.py, where 2*3*4 is x**2 + y**2, and src/**/a/**/b.",
        r"C:\Users\me\.cache, \\server\share and \(x\)",
        "make \\\nall",
        "<details><summary>More</summary></details>",
    ],
)
def test_what_only_looks_like_markup_is_shown_as_written(text):
    assert shown(text, 80) == text.split("\n")


def test_marks_that_are_drawn_are_left_out_and_addresses_are_shown():
    assert shown('**Bold** \\* `a` [b](http://x/ü "c") ![d](e.png)', 80) == [
        'Bold * a b (http://x/ü "c") [picture: d] (e.png)'
    ]
    assert shown("> 3. a\n> 7. b") == ["▌  3. a", "▌  7. b"]


def test_a_table_wraps_its_cells_and_is_stacked_when_it_cannot_fit():
    table = "| Name | Size |\n|---|--:|\n| abcdefghijklmn | 1 |\n| b | 2 | 3 |"
    assert shown(table, 17) == [
        "Name         Size",
        "──────────  ─────",
        "abcdefghij      1",
        "klmn             ",
        "b           2 | 3",
    ]
    assert shown(table, 14) == ["Name: ", "abcdefghijklmn", "Size: 1", "", "Name: b", "Size: 2 | 3"]


def test_a_frame_of_a_long_table_renders_only_its_last_rows(monkeypatch):
    rows = [f"| {number} | {'word ' * (number % 7)}|\n" for number in range(300)]
    text = "Intro\n\n| N | Text |\n|--:|---|\n" + "".join(rows) + "\nAfter\n\n| a |\n|---|\n| b |\n\nEnd\n\n."
    whole, parsed = StreamedMarkdown().lines(text, look(40)), []
    monkeypatch.setattr(streaming, "parse", lambda source: parsed.append(source.count("\n")) or parse(source))
    streamed = StreamedMarkdown()
    for end in range(0, len(text), 97):
        streamed.lines(text[:end], look(40))
    assert streamed.lines(text, look(40)) == whole and max(parsed) < 60
    assert re.findall(r"\d+", "\n".join(shown(text))) == [str(number) for number in range(300)]


def test_a_plus_is_not_drawn_as_the_same_bullet_as_a_minus():
    assert shown("+ fast\n- costly") == [" + fast", " • costly"]
