"""Ways to time a tactic: on this process's GPU, in a worker process, or from a recording."""
