from autotune_model.cost_models.gemm.card_constants import card_constants
from autotune_model.tactics.known_devices import known_device


def constants(name):
    return card_constants(known_device(name))


def test_each_measured_card_has_its_own():
    cards = ("b200", "gb200", "b300", "gb300", "rtx_pro_6000_server")
    assert len({constants(card) for card in cards} - {None}) == len(cards)


def test_other_cards_borrow_only_within_their_generation():
    assert constants("rtx_5090") == constants("dgx_spark") == constants("rtx_pro_6000_server")
    assert constants("h100") is None
