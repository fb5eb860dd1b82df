"""Reads text and CSV files as people save them, and writes any file whole."""
