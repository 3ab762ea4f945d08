"""The CPU cannot run these as they are saved, so numpy gives the answers."""

import math

import numpy as np
import pytest

from tests.support.graphs import parse, seeded
from tests.support.preparing import repaired

X, SCALE, BIAS = seeded(2, 4, 4, 4), seeded(4, seed=1), seeded(4, seed=2)


def check(call, want, opset=17, x=X, **weights):
    kind = "float16" if x.dtype == np.float16 else "float"
    text = f"({kind}{list(x.shape)} x) => ({kind}{list(want.shape)} y) {{ y = com.microsoft.{call} }}"
    done = repaired(parse(text, opset=opset, g=SCALE, b=BIAS, **weights))
    assert not any("." in each for each in done.operators)
    done.check(want, x=x)


def normal(values, axes):
    return (values - values.mean(axes, keepdims=True)) / np.sqrt(values.var(axes, keepdims=True) + 1e-5)


def group_norm(image):
    return normal(image.reshape(2, 16, 2, 2), (1, 3)).reshape(image.shape) * SCALE + BIAS


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("axis", [2, 3])
def test_bias_softmax_runs_over_every_axis_from_its_own(axis, opset):
    mask = seeded(2, 1, 4, 4, seed=3)
    powers = np.exp(X + mask)
    want = powers / powers.sum(tuple(range(axis, 4)), keepdims=True)
    check(f"BiasSoftmax<axis={axis}, is_inner_broadcast=1>(x, m)", want, opset, m=mask)


@pytest.mark.parametrize("opset", [11, 18])
def test_bias_split_gelu(opset):
    left, right = np.split(X[0] + BIAS, 2, axis=-1)
    check("BiasSplitGelu(x, b)", left * right * (1 + np.vectorize(math.erf)(right / 2**0.5)) / 2, opset, X[0])


def test_bias_add():
    check("BiasAdd(x, b, r)", X[0] + BIAS + X[1], x=X[0], r=X[1])


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_group_norm_with_its_activation(dtype):
    plain = group_norm(X)
    check("GroupNorm<groups=2, activation=1>(x, g, b)", plain / (1 + np.exp(-plain)), x=X.astype(dtype))


def test_group_norm_with_the_channels_first():
    want, image = (each.transpose(0, 3, 1, 2).copy() for each in (group_norm(X), X))
    check("GroupNorm<groups=2, activation=0, channels_last=0>(x, g, b)", want, 11, image)


@pytest.mark.parametrize("shape", [(2, 4), (2, 1, 1, 4)], ids=str)
def test_skip_group_norm(shape):
    residual = seeded(*shape, seed=3)
    want = group_norm(X + SCALE + residual.reshape(2, 1, 1, 4))
    check("SkipGroupNorm<groups=2, activation=0>(x, g, b, r, g)", want, r=residual)


def test_layer_normalisations_put_in_onnxruntimes_domain():
    check("LayerNormalization(x, g, b)", normal(X, -1) * SCALE + BIAS, 13)
    check("SimplifiedLayerNormalization(x, g)", X / np.sqrt((X * X).mean(-1, keepdims=True) + 1e-5) * SCALE)
