import pytest

from autotune_model.tactics import settings
from autotune_model.tactics.errors import InputError


@pytest.mark.parametrize(
    ("text", "is_on"),
    [("1", True), (" True\r", True), ("YES", True), ("on", True), ("", False), ("Off", False)],
)
def test_every_switch_reads_the_same_words(monkeypatch, text, is_on):
    for variable in ("AUTOTUNE_MODEL_STRICT", "AUTOTUNE_MODEL_EAGER", settings.HOST_SWITCH):
        monkeypatch.setenv(variable, text)
    assert settings.strict() == is_on
    assert (settings.timing_mode() == "eager") == is_on
    assert settings.host_switch() == ("1" if is_on else "")


def test_a_word_that_is_not_understood_is_refused(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_MODEL_STRICT", "enabled")
    with pytest.raises(InputError, match=r"AUTOTUNE_MODEL_STRICT must be .* not 'enabled'"):
        settings.strict()
