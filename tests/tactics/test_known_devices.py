import pytest

from autotune_model.tactics.known_devices import SHORT_NAMES, describe_device, known_device


def test_every_short_name_finds_its_card():
    assert {short: known_device(short.upper()).name for short in SHORT_NAMES} == SHORT_NAMES


def test_a_known_card_keeps_its_datasheet_rates_and_takes_the_drivers_sizes():
    device = describe_device("NVIDIA H200", 90, 132, 123, 456, 1e12, 1e9)
    assert (device.memory_bytes_per_s, device.l2_bytes) == (4.8e12, 123)


@pytest.mark.parametrize(
    ("name", "sm_version", "sm_count", "clock_hz", "fp16_flops", "fp4_flops"),
    [
        ("NVIDIA A100-SXM4-80GB", 80, 108, 1.41e9, 312e12, None),
        ("NVIDIA H200", 90, 66, 1.83e9, 989e12 / 2, None),  # A slice of a known card.
        ("An SM120 card", 120, 188, 2.43e9, 468e12, 1871e12),
    ],
)
def test_other_cards_rates_follow_from_their_clock(
    name, sm_version, sm_count, clock_hz, fp16_flops, fp4_flops
):
    device = describe_device(name, sm_version, sm_count, 1, 1, 1e12, clock_hz)
    assert device.fp16_flops == pytest.approx(fp16_flops, rel=0.01)
    assert device.fp4_flops == (fp4_flops and pytest.approx(fp4_flops, rel=0.01))
