"""FlashInfer: its autotuner and its runners."""
