from collections import OrderedDict
from html.parser import HTMLParser

import torch
from torch import nn

from checkmate_py.report.page import render
from tests import support

MARKUP = "</td><script>alert('$x$')</script>&amp;é"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_and_nothing_is_fetched():
    model = nn.Sequential(OrderedDict({MARKUP: support.mlp()}))
    page = Page(render(support.solve(model, "60%", support.rows()).plan.solution, f"<b>{MARKUP}"))
    assert not page.tags & {"script", "b", "link"}
    assert f"{MARKUP}.0.0" in page.text and f"Memory plan for <b>{MARKUP}" in page.text
    assert [link[:15] for link in page.links] == ["data:image/png;"]


def test_a_meta_plan_gives_the_total_and_says_what_is_missing():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(2**14, 2**14, bias=False) for _ in range(4)))
        x = torch.empty(2**14, 2**14, requires_grad=True)
    model[0].requires_grad_(False)
    plan = support.solve(model, "20GiB", x).plan
    summary, page = str(plan), Page(render(plan.solution, "large"))
    assert "weights (4.0 GiB), inputs (1.0 GiB), optimizer state (6.0 GiB for Adam)" in summary
    assert "31.0 GiB" in summary and "not kernel workspace" in summary
    assert len(summary.splitlines()) <= 10
    assert "In all31.0 GiB" in page.text and "Not in this total: kernel workspace" in page.text
