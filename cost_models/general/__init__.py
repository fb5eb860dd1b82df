"""Predicts tactics that have no roofline, from their likeness and from timings alone."""
