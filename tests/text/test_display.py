import re
from html.parser import HTMLParser
from itertools import combinations
from pathlib import Path

import pytest

from kdist.text import highlight, html_report, keywords, plot_keywords

HOSTILE = "=1 <b>bold</b> <script>alert(1)</script> [red]fox \x1b[2Jfox & $x$"


def find_marks(text, **options):
    [coloured] = highlight(text, keywords(text, **options))
    return re.findall("\x1b\\[1;3.m(.*?)\x1b\\[0m", coloured, re.DOTALL)


def test_every_form_of_a_keyword_is_marked():
    assert find_marks("Donors give; a donor rests.", k=1) == ["Donors", "donor"]


def test_a_phrase_is_marked_only_where_it_is_one():
    text = "Blood banks and the blood\nbank, but not blood, bank"
    assert find_marks(text, k=1, phrases=True) == ["Blood banks", "blood\nbank"]


def test_escape_codes_do_not_reach_the_terminal():
    [coloured] = highlight(HOSTILE, keywords(HOSTILE))
    assert re.sub("\x1b\\[(1;3.|0)m", "", coloured) == HOSTILE.replace("\x1b", "\ufffd")


def test_markup_stays_text_in_the_page():
    tags, data = set(), []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = data.append
    parser.feed(html_report(HOSTILE, keywords(HOSTILE, candidates=["<i>fox</i>"])))
    assert not tags & {"b", "i", "script", "link", "img"}
    assert HOSTILE.replace("\x1b", "\ufffd") in "".join(data)


def test_texts_and_results_must_pair_up():
    with pytest.raises(ValueError, match="2 texts but 1 results"):
        highlight(["fox", "dog"], keywords("fox"))


def test_the_plot_ties_each_word_to_its_keyword():
    figure = plot_keywords("cat, cat, tax, tax, kitten, taxation", k=2)
    [axes] = figure.axes
    label_at = {tuple(label.xy): label.get_text().split()[0] for label in axes.texts}
    ties = {tuple(label_at[tuple(end)] for end in line.get_xydata()) for line in axes.lines}
    assert ties == {("kitten", "cat"), ("taxation", "tax")}


def test_a_plot_of_keywords_alone():
    [axes] = plot_keywords("fox").axes
    assert [label.get_text() for label in axes.texts] == ["fox 100%"]


def test_the_page_opens_with_the_commonest_keywords():
    texts = ["a fox", "foxes", "the fox", "a dog"]
    page = html_report(texts, keywords(texts))
    assert re.findall(r">(\w+)</th>.*?>(\d+)</div>", page) == [("fox", "3"), ("dog", "1")]
    assert page.index("</table>") < page.index("<article>")


@pytest.mark.slow
def test_no_two_labels_of_a_plot_overlap():
    story = (Path(__file__).parents[2] / "examples" / "article.txt").read_text()
    figure = plot_keywords(story, k=5, phrases=True)
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in figure.axes[0].texts]
    assert len(boxes) > 15
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
