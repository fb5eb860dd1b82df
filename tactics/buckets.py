"""The token counts at which a layer is tuned."""

from autotune_model.tactics.errors import InputError


def token_buckets(max_tokens: int) -> tuple[int, ...]:
    """The powers of two below ``max_tokens``, then ``max_tokens`` itself."""
    if max_tokens < 1:
        raise InputError(f"max_tokens must be at least 1, not {max_tokens}")
    return (*(2**power for power in range((max_tokens - 1).bit_length())), max_tokens)
