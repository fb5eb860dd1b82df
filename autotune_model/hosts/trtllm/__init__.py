"""TensorRT-LLM: its autotuner, its runners and its files."""
