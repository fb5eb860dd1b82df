from dataclasses import astuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autotune_model.tactics.decoders import flashinfer, trtllm
from autotune_model.tactics.geometry import Geometry

UNKNOWN = Geometry()
RUBIN = ((256, 128, 256), (256, 128, 128), (2, 1), False, True)

tiles = st.tuples(st.sampled_from([128, 256]), st.sampled_from([64, 128, 192, 256]))
clusters = st.tuples(st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]))
atoms = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.sampled_from(["base", "mixed_clusters", "static", "m", "sm100", "sm107", [], {}]),
    tiles,
    clusters,
)
literals = st.recursive(atoms, lambda inner: st.lists(inner, max_size=11).map(tuple), max_leaves=20)


def outline(geometry):
    tile = geometry.tile_m, geometry.tile_n, geometry.tile_k
    return tile, (geometry.cluster_m, geometry.cluster_n), geometry.two_cta


def cutedsl(tactic):
    return trtllm.decode("cutedsl", tactic)


@pytest.mark.parametrize(
    ("sm_version", "count", "index", "expected"),
    [
        (120, 32, 0, ((32, 128, 128), (1, 1), False)),
        (120, 32, 1, ((128, 32, 128), (1, 1), False)),
    ],
)
def test_flashinfer_cutlass_index(sm_version, count, index, expected):
    assert outline(flashinfer.decode("cutlass", index, sm_version, count, index)) == expected


def test_each_cutlass_list_has_its_count_of_distinct_kernels():
    for (_, count), listed in flashinfer.CUTLASS_LISTS.items():
        assert len(set(listed)) == len(listed) == count


@pytest.mark.parametrize(
    ("index", "sm_version", "count"), [(0, 100, 33), (0, 110, 32), (32, 100, 32), (-1, 100, 32)]
)
def test_an_index_into_an_unknown_list_is_not_guessed(index, sm_version, count):
    assert trtllm.decode("cutlass", index) == UNKNOWN
    assert flashinfer.decode("cutlass", index, sm_version, count, 0) == UNKNOWN


def test_opaque_and_simple_backends():
    assert trtllm.decode("cublaslt", 7) == Geometry(list_position=7)
    assert flashinfer.decode("cudnn", (3, ((1, 2),)), 100, 9, 4) == Geometry(list_position=4)
    assert trtllm.decode("cuda_core", 0).tensor_cores is False
    assert trtllm.decode("marlin", 0) == UNKNOWN


@given(tiles, clusters, st.booleans())
def test_cutedsl_tile_is_per_cta_and_swapping_transposes_it(tile, cluster, prefetch):
    plain, swapped = (cutedsl((tile, cluster, swap_ab, prefetch)) for swap_ab in (False, True))
    assert outline(plain) == ((128, tile[1], 256), cluster, tile[0] == 256)
    assert outline(swapped) == ((tile[1], 128, 256), cluster[::-1], tile[0] == 256)
    assert (plain.swap_ab, swapped.swap_ab, plain.prefetch) == (False, True, prefetch)
    assert cutedsl((tile, cluster, False, prefetch, 1, True)) == plain
    tactic = (tile, cluster, True, prefetch, "sm100", None)
    assert outline(flashinfer.decode("cute-dsl", tactic, 100, 32, 0)) == outline(swapped)


@pytest.mark.parametrize(
    ("tile_m", "instruction_m", "rows", "two_cta"),
    [(128, 128, 128, False), (256, 256, 128, True), (256, 128, 256, False), (512, 256, 256, True)],
)
def test_rubin_tiles(tile_m, instruction_m, rows, two_cta):
    shapes = (tile_m, 192, 256), (instruction_m, 192, 128), (2, 2)
    expected = ((rows, 192, 256), (2, 2), two_cta)
    geometry = cutedsl(("base", *shapes, False, False, "clc_dynamic", "m", 4))
    assert (outline(geometry), geometry.split_k, geometry.persistent) == (expected, 4, False)
    tactic = ((tile_m, 192), (2, 2), False, False, "sm107", (instruction_m, 192, 128, 256, 0))
    assert outline(flashinfer.decode("cute-dsl", tactic, 107, 32, 0)) == expected


def test_rubins_shorter_and_longer_spellings_agree():
    full = ("base", *RUBIN, "static", "m", 1, 64)
    assert {cutedsl(full[:length]) for length in range(6, 11)} == {cutedsl(RUBIN)} != {UNKNOWN}
    mixed = ("mixed_clusters", *RUBIN[:2], (4, 2), (2, 1), True, False)
    (geometry,) = {cutedsl((*mixed, *rest)) for rest in ((), ("m",), ("static", "m"))}
    assert outline(geometry) == ((128, 128, 256), (2, 4), True)


@pytest.mark.parametrize(
    ("kernel", "extra", "tile_k", "split_k"),
    [
        ("sm100", 8, 512, 1),
        ("sm100sk", 4, 256, 4),
        ("sm103", True, 768, 1),
        ("sm130", 1, None, None),
    ],
)
def test_flashinfer_kernel_types(kernel, extra, tile_k, split_k):
    geometry = flashinfer.decode(
        "cute-dsl", ((128, 8), (1, 1), True, False, kernel, extra), 0, 1, 0
    )
    assert (geometry.tile_k, geometry.split_k) == (tile_k, split_k)


def assert_sound(tactic):
    geometries = [
        *(trtllm.decode(b, tactic) for b in ("cutlass", "cublaslt", "cutedsl", "cuda_core")),
        *(flashinfer.decode(b, tactic, 100, 32, 0) for b in ("cutlass", "cute-dsl", "b12x")),
    ]
    for geometry in geometries:
        assert all(value is None or isinstance(value, int) for value in astuple(geometry))
        assert all(size is None or size > 0 for size in (*outline(geometry)[0], geometry.split_k))


@given(literals)
def test_any_literal_decodes_to_something_sound(tactic):
    assert_sound(tactic)


@pytest.mark.parametrize(
    "tactic",
    [
        ("base", *RUBIN, "static", "m", 2),
        ("mixed_clusters", *RUBIN[:2], (4, 2), (2, 1), True, False, "m"),
        ((256, 64), (2, 1), True, False, 2, True),
        ((256, 64), (2, 1), True, False, "sm107", (256, 64, 128, 256, None)),
    ],
)
@given(st.integers(0, 8), literals)
def test_a_real_tactic_with_one_wrong_field_decodes_to_something_sound(tactic, position, field):
    assert_sound((*tactic[:position], field, *tactic[position + 1 :]))
