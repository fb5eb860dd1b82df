from autotune_model.cost_models.gemm.card_constants import card_constants
from autotune_model.cost_models.gemm.kernels import operands_of
from autotune_model.tactics.known_devices import known_device
from autotune_model.tactics.problem import Problem


def constants(name, dtype="nvfp4"):
    return card_constants(known_device(name), operands_of(Problem(1, 1, 1, dtype)))


def test_each_measured_card_has_its_own():
    cards = ("b200", "gb200", "b300", "gb300", "rtx_pro_6000_server")
    assert len({tuple(constants(card).factors.values()) for card in cards} - {()}) == len(cards)


def test_other_cards_borrow_only_within_their_generation():
    assert constants("rtx_5090") == constants("dgx_spark") == constants("rtx_pro_6000_server")
    assert constants("h100") == ({}, {})


def test_what_was_fitted_to_fp4_mmas_is_kept_from_other_operands():
    assert set(constants("b200", "bfloat16").factors) == {"launch", "memory"}
