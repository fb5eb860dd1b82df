import pytest
import torch

from autotune_model.ops.routing import combine_rows, sort_by_expert
from autotune_model.runners import routing
from autotune_model.tactics.errors import InputError


def test_bad_operands_are_named():
    with pytest.raises(InputError, match="chosen must be"):
        sort_by_expert(torch.zeros(3, dtype=torch.long), 2)
    with pytest.raises(InputError, match="rows and weights"):
        combine_rows(torch.ones(6, 8).half(), torch.ones(3, 2).int(), torch.ones(3, 4))


def test_sorting_is_stable_and_drops_slots_that_name_no_expert():
    offsets, tokens, rows = sort_by_expert(torch.tensor([[2, 0], [3, 2], [-1, 0]]), 3)
    assert offsets.tolist() == [2, 2, 4]
    assert tokens.tolist()[:4] == [0, 2, 0, 1]
    assert rows.tolist() == [[2, 0], [-1, 3], [-1, 1]]
    values = torch.tensor([1, 2, 4, 8, torch.nan, torch.nan]).bfloat16()[:, None]
    weights = torch.tensor([[1, 0.5], [torch.nan, 2], [1, 3]])
    assert combine_rows(values, rows, weights).flatten().tolist() == [4.5, 16, 6]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "features"),
    [(1, 8, 128, 2048), (37, 2, 4, 64), (1031, 10, 512, 2880), (4096, 8, 1, 8)],
)
@pytest.mark.parametrize(
    ("index_dtype", "dtype", "weight_dtype"),
    [(torch.int64, torch.bfloat16, torch.float32), (torch.int32, torch.half, torch.half)],
)
def test_the_routing_kernels_equal_torch(
    tokens, top_k, experts, features, index_dtype, dtype, weight_dtype
):
    torch.manual_seed(0)
    chosen = torch.randint(-1, experts + 1, (tokens, top_k), dtype=index_dtype, device="cuda")
    results = sort_by_expert(chosen, experts)
    torch.testing.assert_close(results, routing.sort_by_expert(chosen, experts))
    values = torch.randn(tokens * top_k, features, dtype=dtype, device="cuda")
    operands = values, results[2], torch.rand(tokens, top_k, dtype=weight_dtype, device="cuda")
    torch.testing.assert_close(combine_rows(*operands), routing.combine_rows(*operands))
