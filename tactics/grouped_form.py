"""The variants of a grouped GEMM, as ``Problem.form`` spells them."""

from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from autotune_model.tactics.errors import InputError
from autotune_model.tactics.problem import Problem

GROUPED_GEMM = "grouped_gemm"
ACTIVATIONS = ("swiglu", "geglu")
# What is written besides, or in place of, a plain result. The last two need an activation.
VARIANTS = ("quantized", "preactivation", "backward")
_FLAGS = ("prob", "no_offsets")


class GroupedForm(NamedTuple):
    activation: str | None = None
    variant: str | None = None
    has_prob: bool = False
    has_offsets: bool = True

    @property
    def words(self) -> tuple[str, ...]:
        flags = ("prob" * self.has_prob, "no_offsets" * (not self.has_offsets))
        return tuple(sorted(filter(None, (self.activation, self.variant, *flags))))

    def problem(
        self, m: int, n: int, k: int, output_dtype: str, experts: int, dtype: str = "nvfp4"
    ) -> Problem:
        if self.variant == "quantized":
            output_dtype = "bfloat16"  # Only cuDNN has a use for it, before quantising.
        return Problem(m, n, k, dtype, output_dtype, GROUPED_GEMM, experts, self.words)

    def output_features(self, n: int) -> int:
        if self.variant == "backward":
            return 2 * n
        return n // 2 if self.activation else n


@cache
def form_of(words: tuple[str, ...]) -> GroupedForm:
    """Raises InputError."""
    activation, variant = _among(words, ACTIVATIONS), _among(words, VARIANTS)
    form = GroupedForm(activation, variant, "prob" in words, "no_offsets" not in words)
    if form.words != tuple(sorted(words)) or (variant in VARIANTS[1:] and not activation):
        raise InputError(
            f"{','.join(words)!r} is not a form of the grouped GEMM. A form has at most one of "
            f"{', '.join(ACTIVATIONS)}; at most one of {', '.join(VARIANTS)}, the last two only "
            f"with an activation; and any of {', '.join(_FLAGS)}"
        )
    return form


def parse_form(text: str) -> GroupedForm:
    """From words with commas between them, or "plain"."""
    return form_of(() if text == "plain" else tuple(word.strip() for word in text.split(",")))


def _among(words: Iterable[str], choices: tuple[str, ...]) -> str | None:
    return next((word for word in words if word in choices), None)
