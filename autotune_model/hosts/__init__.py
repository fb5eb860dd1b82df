"""Adapters that let our search drive the autotuners of TensorRT-LLM and FlashInfer."""
