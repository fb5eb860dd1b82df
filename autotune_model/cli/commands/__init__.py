"""One module for each subcommand, with ``add_arguments(parser)`` and ``run(args) -> Report``."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Report:
    data: object  # Printed under --json.
    text: str  # Printed otherwise.
    exit_code: int = 0
