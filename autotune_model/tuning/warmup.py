"""Tunes a model's layers, on one GPU or shared out among the ranks of a job. No torch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tqdm import tqdm

from autotune_model.measure.gpu import Gpu
from autotune_model.shapes import LayerShape
from autotune_model.store.gpu_store import Store
from autotune_model.store.winners import Winner
from autotune_model.tactics.buckets import token_buckets
from autotune_model.tactics.candidate import Candidate
from autotune_model.tactics.errors import InputError, TacticFailedError
from autotune_model.tactics.grouped_form import GroupedForm
from autotune_model.tactics.problem import Problem
from autotune_model.tuning.ranks import Ranks
from autotune_model.tuning.tuner import Options, Tuned, Tuner


@dataclass(frozen=True, slots=True)
class Layer:
    name: str
    problem: Problem  # With M = 0.
    max_rows: int

    def buckets(self) -> list[Problem]:
        return [replace(self.problem, m=m) for m in token_buckets(self.max_rows)]


@dataclass(frozen=True, slots=True)
class TunedLayer:
    layer: Layer
    results: Sequence[Tuned]  # In ascending M.
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Warmup:
    layers: Sequence[TunedLayer]
    seconds: Mapping[str, float]  # By activity, summed over the ranks.
    unsaved: int  # Winners that a fault of the disk, or too little GPU memory, kept from the cache.


def layers_of(
    shapes: Sequence[LayerShape],
    max_tokens: int,
    output_dtype: str = "bfloat16",
    expert_forms: Sequence[GroupedForm] = (GroupedForm(),),
    dtype: str = "nvfp4",
) -> list[Layer]:
    layers = []
    for shape in shapes:
        problems = {shape.layer: Problem(0, shape.n, shape.k, dtype, output_dtype)}
        if shape.experts is not None:
            problems = {
                " + ".join((shape.layer, *form.words)): form.problem(
                    0, shape.n, shape.k, output_dtype, shape.experts, dtype
                )
                for form in expert_forms
            }
        max_rows = max_tokens * shape.rows_per_token
        layers += [Layer(name, problem, max_rows) for name, problem in problems.items()]
    return distinct_layers(layers)


def distinct_layers(layers: Sequence[Layer]) -> list[Layer]:
    """One for each distinct GEMM, under its first name and up to the most rows of any."""
    distinct: dict[Problem, Layer] = {}
    for layer in layers:
        first = distinct.setdefault(layer.problem, layer)
        distinct[layer.problem] = replace(first, max_rows=max(first.max_rows, layer.max_rows))
    return list(distinct.values())


def warm_up(
    gpu: Gpu, store: Store, layers: Sequence[Layer], options: Options, ranks: Ranks
) -> Warmup:
    """Ranks take whole layers, since each bucket teaches the next. All end with every winner."""
    peers = ranks.peers(store.setup)
    _merge_winners(store, layers, ranks, peers)
    tuner = Tuner(gpu, store, options)
    # Unfinished layers first, so that they are dealt out evenly. Every peer must sort alike.
    queue = sorted(layers, key=lambda layer: _is_saved(store, layer))
    mine = ranks.share(queue, peers)
    total = sum(len(layer.buckets()) for layer in mine)
    with tqdm(total=total, desc="Tuning", unit="bucket", disable=ranks.rank > 0) as progress:
        tuned = [_tune_layer(tuner, layer, progress) for layer in mine]
    for winner in _merge_winners(store, mine, ranks, peers):
        with suppress(TacticFailedError), tuner.stopwatch.charging("compiling"):
            # This machine will serve it too.
            gpu.bench(winner.problem).prepare(Candidate(*winner.tactic))
    store.cache.flush()
    unsaved = len(store.cache.unsaved) + tuner.short_of_memory
    shares = ranks.gather((tuned, dict(tuner.stopwatch.seconds), unsaved))
    by_layer = {each.layer: each for peer in peers for each in shares[peer][0]}
    seconds: dict[str, float] = {}
    for peer in peers:
        for activity, spent in shares[peer][1].items():
            seconds[activity] = seconds.get(activity, 0.0) + spent
    return Warmup([by_layer[layer] for layer in layers], seconds, sum(each[2] for each in shares))


def _is_saved(store: Store, layer: Layer) -> bool:
    return store.winners_of(layer.problem).keys() >= set(token_buckets(layer.max_rows))


def _tune_layer(tuner: Tuner, layer: Layer, progress: tqdm) -> TunedLayer:
    """A layer that fails must not cost the others, or leave the other ranks waiting."""
    results, error, buckets = [], None, set(layer.buckets())
    try:
        for tuned in tuner.tune_layer(layer.problem, layer.max_rows):
            results.append(tuned)
            progress.update(tuned.outcome.problem in buckets)
    except (InputError, TacticFailedError) as failure:
        error = str(failure)
    return TunedLayer(layer, sorted(results, key=lambda tuned: tuned.outcome.problem), error)


def _merge_winners(
    store: Store, offered: Sequence[Layer], ranks: Ranks, peers: Sequence[int]
) -> list[Winner]:
    """Give every peer the fastest of their best-searched winners. Returns the agreed ones."""
    if ranks.count == 1:
        return []
    mine = [winner for layer in offered for winner in store.winners_of(layer.problem).values()]
    offers = ranks.gather(mine)
    timed = [each for peer in peers for each in offers[peer] if each.latency_us is not None]
    agreed: dict[Problem, Winner] = {}
    for winner in sorted(timed, key=lambda winner: (-len(winner.field), winner.latency_us)):
        agreed.setdefault(winner.problem, winner)
    store.load()  # Ranks that share a folder have little to copy.
    for problem, winner in agreed.items():
        if store.winners_of(problem).get(problem.m) != winner:
            store.add(winner)
    return list(agreed.values())
