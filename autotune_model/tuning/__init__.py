"""Runs the search on a GPU, in a worker process or on a recording, and keeps what it finds."""
