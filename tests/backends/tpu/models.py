"""The kernels that are both simulated and compiled at full size."""

import itertools

import numpy as np

import modelbuilder as mb
from tests.helpers import random


def dense(x, w, bias):
    return mb.nn.dense(x, w, bias)


def network(x, *parameters):
    for w, bias in zip(parameters[::2], parameters[1::2], strict=True):
        x = dense(x, w, bias)
    return x


def network_arguments(batch):
    layers = itertools.pairwise([784, 256, 256, 10])
    return [random(batch, 784), *(x for k, n in layers for x in (random(k, n) / 30, random(n)))]


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def layer_norm(x, scale, shift):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * scale + shift
