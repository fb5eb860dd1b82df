"""Recorded Triton families as configs with no roofline, replayed one by one or in rounds."""

from functools import cache
from random import Random

from autotune_model.cost_models.predictor import Predictor
from autotune_model.hosts.config_search import as_device_allows, gpu_or_cpu
from autotune_model.hosts.configs import ConfigBench, candidate_of
from autotune_model.measure.replay import read_recording, regret_percent
from autotune_model.search import Search
from autotune_model.tactics.problem import layer_of
from benchmarks.harness.held_out import DATA

FITTED, LEFT_OUT = ("fp8", "tma", "norm"), ("attention", "int8", "experts")
LAYERS, SIZES_IN_ROUNDS = 2, 5


@cache
def recorded_layers(family):
    """Each is a list of (problem, candidates, latencies), in ascending size."""
    recording, layers = read_recording(DATA / f"families/triton-{family}.parquet"), {}
    for problem in recording.problems():
        recorded = recording.candidates(problem)
        configs = (dict(each.parameters) or dict(enumerate(each.sub_tactic)) for each in recorded)
        layers.setdefault(layer_of(problem), []).append(
            (
                as_device_allows(problem, gpu_or_cpu(None)),  # A CPU has no roofline.
                [
                    candidate_of(family, {str(name): v for name, v in each.items()})
                    for each in configs
                ],
                [recording.latency_us(problem, each) for each in recorded],
            )
        )
    return recording.device, list(layers.values())


def replayed(family, constants=None, seed=0, in_rounds=False):
    """Some of its layers in turn, as in a host. Or some sizes in any order, as in Triton."""
    (device, layers), random = recorded_layers(family), Random(seed)
    steps = [each for layer in random.sample(layers, LAYERS) for each in layer]
    predictor, compiled, regrets, timings = Predictor(device), set(), [], 0
    if constants:
        predictor.general.constants["parameters"] = constants
    search = Search(predictor)
    for problem, candidates, latency_us in (
        random.sample(steps, SIZES_IN_ROUNDS) if in_rounds else steps
    ):
        bench = ConfigBench(candidates, list, latency_us.__getitem__, compiled)
        if not in_rounds:
            bench.compile_width, bench.compile_ahead = 0, lambda each: None
        trial, winner = search.run_trial(problem, candidates, bench)
        compiled.update(candidates[each.number].compile_key for each in trial.timings)
        regrets.append(latency_us[winner] / min(latency_us) - 1)
        timings += bench.timings
    counts = {"timings": timings / len(regrets), "compiles": len(compiled)}
    return {**counts, **regret_percent(regrets)}
