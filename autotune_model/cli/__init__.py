"""The ``autotune-model`` command."""
