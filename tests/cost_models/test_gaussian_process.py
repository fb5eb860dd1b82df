import numpy as np
import pytest
import torch

from autotune_model.cost_models.gemm.features import LAYOUT, NAMES
from autotune_model.cost_models.learning.constants import shipped_constants
from autotune_model.cost_models.learning.gaussian_process import Covariance, between, variance
from benchmarks.fitting.descent import FreeTerm


@pytest.mark.parametrize("name", shipped_constants().terms)
def test_the_covariance_that_is_fitted_is_the_one_that_is_used(name):
    term = shipped_constants().terms[name]
    points = np.random.default_rng(0).integers(3, size=(len(NAMES), 20)).astype(float)
    embedded = Covariance(term, LAYOUT).embed(points)
    used = between(embedded, embedded)
    fitted, _ = FreeTerm(term).covariance(torch.tensor(points.T[None]), 20)
    np.testing.assert_allclose(used, fitted[0].detach(), rtol=1e-5)
    np.testing.assert_allclose(used.diagonal(), variance([embedded]))
    assert np.linalg.eigvalsh(used).min() > -1e-9
