import pytest

from autotune_model.shapes import LayerShape
from autotune_model.tactics.errors import InputError
from autotune_model.tactics.grouped_form import parse_form
from autotune_model.tuning.warmup import layers_of
from tests.grouped_problems import grouped


@pytest.mark.parametrize("text", ["", "relu", "swiglu,geglu", "backward", "prob,prob"])
def test_what_is_no_form_is_refused(text):
    with pytest.raises(InputError, match="is not a form"):
        parse_form(text)


def test_a_warm_up_tunes_the_problems_that_the_ops_will_ask_for():
    forms = [parse_form("swiglu, quantized"), parse_form("prob")]
    shapes = [LayerShape("up", 128, 64, experts=8, rows_per_token=2), LayerShape("out", 64, 64)]
    fused, weighted, dense = layers_of(shapes, 16, "float16", forms)
    assert fused.problem == grouped(8, 0, 128, 64, ["quantized", "swiglu"])
    assert weighted.problem == grouped(8, 0, 128, 64, ["prob"], "float16")
    assert (weighted.name, weighted.max_rows, dense.problem.form) == ("up + prob", 32, ())
