"""Times contestants in turn, eagerly and in a CUDA graph, by the wall clock."""

import math

import torch

from benchmarks.harness.live_hosts import retimed_us
from benchmarks.harness.llama_tuning import seconds_for

SAMPLE_S = 0.005


def graph_of(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def eager_and_graph_us(calls, rounds=7):
    """``{"eager": {name: us}, "graph": {name: us}}``: the medians for one call of each."""
    replays = {name: graph_of(call).replay for name, call in calls.items()}
    return {"eager": times_us(calls, rounds), "graph": times_us(replays, rounds)}


def times_us(calls, rounds):
    counts = {name: math.ceil(SAMPLE_S / seconds_for(call)) for name, call in calls.items()}

    def time_us(name):
        def repeat():
            for _ in range(counts[name]):
                calls[name]()

        return 1e6 * seconds_for(repeat) / counts[name]

    return retimed_us(time_us, calls, rounds)
