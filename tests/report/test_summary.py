import json
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import torch

from quantport.report import summarize
from quantport.targets.interface import Costs, LayerCost, TensorSpec

KNOWN = Costs(
    "Not measured.",
    [LayerCost("stem.0", "conv", np.int64(12000), 300, 2048), LayerCost("head", "softmax")],
    ram=2048,
)
MEASURED = replace(
    KNOWN,
    method="Cycles are an estimate.",
    layers=[replace(KNOWN.layers[0], cycles=30000), replace(KNOWN.layers[1], cycles=500)],
    flash=1234,
    stack=96,
    cycles=30500,
)


def report(measure=True, costs=None, float_layers=()):
    build = SimpleNamespace(
        inputs=[TensorSpec("x", (1, 3), torch.int8, 0.5, -128)],
        outputs=[TensorSpec("y", (), torch.float32)],
        float_layers=float_layers,
        costs=lambda measure: costs or (MEASURED if measure else KNOWN),
    )
    return summarize("kws", "cortex-m4", build, measure)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data.strip())


def test_text():
    assert str(report(float_layers=["head"])).splitlines() == [
        "Layer   Operation    MACs  Constants    RAM  Cycles",
        "stem.0  conv       12,000        300  2,048  30,000",
        "head    softmax         0          -      -     500",
        "",
        "kws for cortex-m4",
        "Flash    1,234  bytes",
        "RAM      2,048  bytes",
        "Stack       96  bytes",
        "Cycles  30,500  estimated",
        "MACs    12,000",
        "Left in float: head.",
        "Cycles are an estimate.",
    ]


def test_without_measuring_only_what_is_known_is_stated():
    known = report(measure=False)
    for text in (str(known), known.to_html()):
        assert "2,048" in text
        assert "Cycles" not in text
        assert "Flash" not in text
    assert json.loads(known.to_json())["cycles"] is None


def test_a_target_with_no_figures():
    empty = report(costs=Costs("Nothing is known."))
    assert str(empty) == "kws for cortex-m4\nNothing is known."
    assert "Nothing is known." in Page(empty.to_html()).texts


def test_json():
    facts = json.loads(report().to_json())
    assert (facts["version"], facts["flash"], facts["macs"]) == (1, 1234, 12000)
    assert facts["inputs"] == [
        {"name": "x", "shape": [1, 3], "dtype": "int8", "scale": 0.5, "zero_point": -128}
    ]
    assert [layer["cycles"] for layer in facts["layers"]] == [30000, 500]


def test_names_stay_text_and_the_page_loads_nothing():
    name = '<script src="x">[bold]é{{ 1 }}\n\x1b[2J</script>'
    hostile = report(costs=Costs("", [LayerCost(name, "conv", 1)]), float_layers=[name])
    page = Page(hostile.to_html())
    assert name in page.texts
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert json.loads(hostile.to_json())["layers"][0]["layer"] == name
    assert '<script src="x">[bold]é{{ 1 }}\\n\\x1b[2J</script>  conv' in str(hostile)
