"""The adapter for the templates that ``torch.compile(mode="max-autotune")`` tunes."""
