"""Draws the JSON of a warm-up or an evaluation as one self-contained page."""
