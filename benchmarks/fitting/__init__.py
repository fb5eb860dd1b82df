"""Writes the constants that the predictor ships with, and those that judge it."""
