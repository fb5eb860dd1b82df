from . import torch_custom_ops  # noqa: F401
