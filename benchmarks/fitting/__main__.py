"""Fits constants, and writes them into the source tree. No GPU."""

import argparse
import json
from pathlib import Path

from autotune_model.cost_models.gemm.card_constants import CARDS_FILE
from autotune_model.cost_models.learning.constants import CONSTANTS_FILE
from autotune_model.files.atomic import write_file
from benchmarks.fitting import cards
from benchmarks.fitting.constants import as_saved, fit
from benchmarks.harness.held_out import FAMILIES, LEFT_OUT_FILE


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fitting", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("families", help="on all kernel families, and without each in turn")
    of_cards = commands.add_parser("cards", help="Blackwell's, which start from the families'")
    of_cards.add_argument("picks", type=Path, help="a CSV of FlashInfer's wins on an RTX PRO 6000")
    args = parser.parse_args()
    if args.command == "cards":
        _write(CARDS_FILE, cards.fitted_file(cards.read_picks(args.picks)))
        return
    _write(CONSTANTS_FILE, as_saved(fit(list(FAMILIES))))
    others = {name: [each for each in FAMILIES if each != name] for name in FAMILIES}
    _write(LEFT_OUT_FILE, {name: as_saved(fit(each)) for name, each in others.items()}, indent=None)


def _write(path: Path, content: object, indent: int | None = 1) -> None:
    write_file(path, f"{json.dumps(content, indent=indent)}\n".encode())


if __name__ == "__main__":
    main()
