import json

import pytest

from autotune_model.shapes import load_shapes


@pytest.fixture
def shapes_of(tmp_path):
    def shapes_of(config, **split):
        (tmp_path / "config.json").write_text(json.dumps(config))
        shapes = load_shapes(tmp_path, **split)
        return {s.layer: (s.n, s.k, s.experts) if s.experts else (s.n, s.k) for s in shapes}

    return shapes_of
