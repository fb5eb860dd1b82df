"""Corrects the prior by perf tables and by timings."""
