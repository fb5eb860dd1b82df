import copy
import pickle

import pytest
import torch
from torch import nn

from autotune_model import autotune, models
from autotune_model.linear import convert_linears
from autotune_model.models import shared_input
from autotune_model.models.sibling_calls import siblings_sharing_an_input
from tests.autotune_model.models.gemm_calls import gemm_calls
from tests.autotune_model.models.tiny_models import relative_error

X = torch.randn(5, 32, generator=torch.Generator().manual_seed(0)).bfloat16()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(32, 128), nn.Linear(32, 24, False), nn.Linear(32, 136)
        self.k.weight.data *= 7
        self.bfloat16()

    def forward(self, x):
        return self.q(x).view(-1, 8), self.k(x).view(len(x), 3, 8).view(-1), self.v(x)


class SharesAll(Block):
    def forward(self, x):
        return self.q(x).view(-1, 8), self.k(x).view(x.shape[0], 3, 8).view(-1), self.v(x)


class Reassigns(Block):
    def forward(self, x):
        x = self.q(x)[:, :32]
        return self.k(x), self.v(x)


class ChangesInPlace(Block):
    def forward(self, x):
        return self.q(x), x.relu_(), self.k(x), x.relu_(), self.v(x)


class Branches(Block):
    def forward(self, x, wants_more=False):
        q = self.q(x)
        return (q, self.k(x), self.v(x)) if wants_more else q


class Autocasts(Block):
    def forward(self, x):
        with torch.autocast("cpu", torch.half):
            q = self.q(x)
        return q, self.k(x), self.v(x)


class ChangesAView(Block):
    def forward(self, x):
        flat = x.view(-1)
        q = self.q(x)
        flat[:16] = 0
        return q, self.k(x), self.v(x)


class ChangesAViewUnseen(Block):
    def forward(self, x):
        flat = x.view(-1)
        return self.q(x), nn.ReLU(True)(flat), self.k(x)


class AssumesContiguous(Block):
    def forward(self, x):
        q, k = self.q(x), self.k(x)
        return q.as_strided(q.shape, (128, 1)), k.float().unsqueeze(0).view(-1)


@pytest.fixture(autouse=True)
def as_if_of_transformers(monkeypatch):
    monkeypatch.setattr(shared_input, "TAKES_STRIDED_OUTPUTS", __name__)


def converted(convert=models.convert, **options):
    block = SharesAll()
    convert(block, **options)
    return block


def assert_equals_separate_calls(block, x=X):
    for joined, layer in zip(block(x), (block.q, block.k, block.v), strict=True):
        assert torch.equal(joined.flatten(), layer(x).flatten())


def widths_called(block, x=X):
    with gemm_calls() as problems:
        block(x)
    return [problem.n for problem in problems]


@pytest.mark.parametrize(
    ("kind", "groups"),
    [
        (SharesAll, [["q", "k", "v"]]),
        (Block, [["q", "k"]]),
        (Reassigns, [["k", "v"]]),
        (ChangesInPlace, []),
        (ChangesAView, [["k", "v"]]),
        (Branches, [["k", "v"]]),
        (Autocasts, [["k", "v"]]),
    ],
)
def test_only_calls_that_surely_see_one_value_are_joined(kind, groups):
    assert siblings_sharing_an_input(kind(), ("q", "k", "v")) == groups


@pytest.mark.parametrize("convert", [models.convert, convert_linears])
def test_one_gemm_gives_each_layers_own_result(convert):
    block = converted(convert)
    assert widths_called(block) == [288]
    assert_equals_separate_calls(block)
    assert_equals_separate_calls(block, X[:1])
    assert_equals_separate_calls(converted(convert, activations="nvfp4"))


def test_the_weights_are_held_once():
    block = converted()
    held = {layer.weight_packed.untyped_storage().data_ptr() for layer in block.children()}
    assert held == {block.q.shared_input[0].wide.weight_packed.data_ptr()}


@torch.inference_mode()
def test_a_layer_called_by_hand_gets_no_stale_result():
    block, x = converted(), X.clone()
    block.q(x)
    x *= 2
    assert torch.equal(block.k(x), block.k(x.clone()))


def test_a_hook_that_changes_one_layers_input_is_obeyed():
    block = converted()
    block.k.register_forward_pre_hook(lambda _, inputs: 2 * inputs[0])
    assert_equals_separate_calls(block)


@torch.inference_mode()
def test_a_hook_that_changes_the_input_in_place_is_obeyed():
    block = converted()
    expected = block.v(-X)
    block.k.register_forward_pre_hook(lambda _, inputs: inputs[0].neg_())
    assert torch.equal(block(X.clone())[2], expected)


def test_an_input_that_changes_between_the_calls_is_read_again():
    models.convert(block := ChangesAViewUnseen())
    assert torch.equal(block(X.clone())[2], block.k(X.relu()))


def test_a_users_own_module_gets_contiguous_outputs(monkeypatch):
    monkeypatch.undo()
    models.convert(block := AssumesContiguous())
    for x, widths in (X, [128, 24]), (X[:1], [152]):
        assert widths_called(block, x) == widths
        assert torch.equal(block(x)[0], block.q(x))


def test_a_much_smaller_layer_keeps_a_scale_of_its_own():
    block = SharesAll()
    block.k.weight.data *= 1e-7
    expected = block.k(X)
    models.convert(block)
    assert relative_error(block(X)[1], expected.flatten()) < 0.15


def test_new_data_in_a_bias_is_used():
    block = converted()
    block.v.bias.data = torch.ones(136).bfloat16()
    assert_equals_separate_calls(block)


def test_a_new_bias_is_used():
    block = converted()
    block.k.bias = nn.Parameter(torch.ones(24).bfloat16())
    assert widths_called(block) == [288]
    assert_equals_separate_calls(block)


def test_an_output_can_be_changed_copied_and_saved_like_any_tensor():
    v = converted()(X)[2]
    assert type(pickle.loads(pickle.dumps(v))) is type(copy.deepcopy(v)) is torch.Tensor
    v += nn.Parameter(torch.ones(136).bfloat16())
    assert v.requires_grad


def test_a_compiled_parent_runs_one_gemm_and_its_like_share_the_graph():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    for block in converted(), converted():
        compiled = torch.compile(block, backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(X), block(X))
    assert [code.count("autotune_model.w4a16_gemm") for code in graphs] == [1]


def test_copies_casts_and_loads_stay_one_gemm():
    block, other = converted(), converted(convert_linears)
    for each in copy.deepcopy(block), pickle.loads(pickle.dumps(block)), block:
        each.load_state_dict(other.state_dict())
        assert torch.equal(each(X)[2], other(X)[2])
        assert widths_called(each.half(), X.half()) == [288]
        assert_equals_separate_calls(each, X.half())


def test_loading_keeps_the_addresses_that_a_graph_may_hold():
    block = converted()
    before = [each.data_ptr() for each in block.q.shared_input[0].wide.buffers()]
    block.load_state_dict(converted().state_dict())
    assert [each.data_ptr() for each in block.cpu().q.shared_input[0].wide.buffers()] == before


def test_many_tokens_run_apart_and_tuning_sees_both_ways(monkeypatch):
    monkeypatch.setattr(shared_input, "MAX_EAGER_TOKENS", 4)
    block = converted()
    assert widths_called(block) == [128, 24, 136]
    with autotune(max_tokens=5):
        assert set(widths_called(block, X[:1])) == {288, 128, 24, 136}
