"""Latency prediction: a physical prior, perf tables, and the timings so far. No torch."""
