"""Frozen records that every layer shares. Standard library only."""
