"""Linear probes: multinomial logistic regression on standardised features."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController
from torch import Tensor

from rlt.seeding import generator

ITERATIONS = 200  # part of the method: the probe and its shuffled control get the same budget
SMALLEST_SPREAD = 1e-5  # a feature that varies less holds only float32 rounding, which must not be read
POOLS = ThreadpoolController()


@dataclass(frozen=True)
class Probe:
    """A fitted probe, which is also a lens. A class that the fit never saw scores minus infinity."""

    weight: Float[Tensor, "classes width"]
    bias: Float[Tensor, " classes"]

    def __call__(self, states: Float[Tensor, "batch width"]) -> Float[Tensor, "batch classes"]:
        return states.double() @ self.weight.to(states.device).T + self.bias.to(states.device)


def fit_probe(states: Float[Tensor, "batch width"], labels: Int[Tensor, " batch"], classes: int) -> Probe:
    features, targets = states.detach().cpu().double().numpy(), labels.cpu().numpy()
    weight, bias = np.zeros((classes, features.shape[1])), np.full(classes, -np.inf)
    seen = np.unique(targets)
    bias[seen] = 0
    if len(seen) > 1:
        scaler = StandardScaler().fit(features)
        scale = np.where(np.sqrt(scaler.var_) < SMALLEST_SPREAD, np.inf, scaler.scale_)
        standard = ((features - scaler.mean_) / scale).astype(np.float32)
        # Matrices this small are slower on several threads.
        with POOLS.limit(limits=1), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            fitted = LogisticRegression(max_iter=ITERATIONS).fit(standard, targets)
        rows = seen[-len(fitted.coef_) :]  # two classes share one row, which scores the second
        weight[rows] = fitted.coef_ / scale
        bias[rows] = fitted.intercept_ - weight[rows] @ scaler.mean_
    return Probe(torch.from_numpy(weight), torch.from_numpy(bias))


def shuffled(labels: Int[Tensor, " batch"], seed: int) -> Int[Tensor, " batch"]:
    """Labels for the control: a probe fitted on these shows what the method finds in nothing."""
    return labels[torch.from_numpy(generator(seed, "shuffled labels").permutation(len(labels)))]
