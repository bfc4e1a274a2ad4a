"""Random programs that are large enough for bands, masks, computed factors and rolled layers.

python -m tests.backends.cpu.large_programs 0 1000    # a long run over these seeds
"""

import copy
import linecache
import random
import re
import sys
import traceback

import numpy as np
from ml_dtypes import bfloat16

import modelbuilder as mb

# In a line, each capital stands for some earlier value of its kind, and `X = ` makes a new one.
# Q has a row for each query, K for each key, S is of queries by keys, and R is anything.
_CHAINS = [
    *["S = Q @ K.mT / 4"] * 3, "S = (K @ Q.mT).mT / 4", "S = Q @ K[..., ::-1, :].mT / 4",
    "S = Q @ K.reshape(-1, *K.shape[-2:])[0].T / 4", "S = np.tanh(S)", "S = S * S / 4", "S = S - S",
    *["S = softmax(S)"] * 3, "S = S - S.max(-1, keepdims=True)", "S = S + K.sum(-1)[..., None, :]",
    "S = S - S.mean({axis}, keepdims=True)", "S = S[..., ::-1]", "S = S[..., ::-1, :]",
    "S = np.roll(S, 1, {axis})", "S = softmax(np.where(seen(S, abs({offset})), S, -np.inf))",
    *["S = np.where(seen(S, {offset}), np.tanh(S), 0)"] * 3, "S = np.where(seen(S, 0), 1, S)",
    "S = np.exp(np.where(seen(S, {offset}), np.tanh(S), -np.inf))", "S = np.tril(S)",
    *["Q = S @ K / 16"] * 4, "K = S.mT @ Q / 16", "Q = S[..., :40] @ K[..., :40, :] / 4",
    "Q = Q + S.sum(-1, keepdims=True) / 16", "Q = Q + S[..., -1:]", "Q = np.tanh(Q)", "K = K * 0.5",
    *["Q = mb.nn.attention(Q, K, K, {heads}, causal=True, offset={offset})"] * 5,
    "Q = mb.nn.attention(Q, K, K, bias=S[..., None, :, :], causal={flag})",
    "Q = mb.nn.attention(Q, K, K, {heads}, seen(S, {offset})[::-1], causal={flag})",
    "Q = mb.nn.attention(Q, K[..., :8], K[..., -8:], Q.shape[-1] // 8, kv_heads=1, causal=True)",
    "Q = mb.nn.attention(Q, Q, Q, {heads}, causal=True)", "Q = mb.nn.rope(Q, offset={offset})",
    "R = S.sum({axis})", "R = S.max(-1)", "R = S.ravel().sum()", "R = S[..., 3:].sum(-1)",
    "R = S.reshape(*S.shape[:-2], -1).sum(-1)", "R = S[..., ::2, :].sum(-1)", "R = S[..., :30]",
    "Q[...] = Q", "K[..., :5, :] = 1", "K *= 0.5", "S[..., -3:] = 1", "S[..., 0, :] = 2", "S += S",
]  # fmt: skip
# X is a left factor, W a right one of (inputs, outputs), and Y a product.
_FACTORS = [
    "W = W[::-1]", "W = W[:, ::-1]", "W = W.T.copy().T", "W = W * W", "W = W - 3", "X = X - 1",
    "W = np.repeat(W[:: {step}], {step}, 0)", "W = np.repeat(W[:, :: {step}], {step}, 1)",
    "W = np.stack([W[::2], W[1::2]], {side}).reshape(w.shape)", "W = np.roll(W, 3, {side})",
    "W = np.stack([W[:, ::2], W[:, 1::2]], {axis}).reshape(w.shape)", "W = np.tile(W[:4], (k4, 1))",
    "W = np.concatenate([W[k4 * 2 :], W[: k4 * 2]])", "W = W.T.reshape(w.shape)", "W = np.triu(W)",
    "W = (W.T.reshape(-1, k4, 4) * W.T[:, ::4, None]).reshape(w.shape[::-1]).T", "W = W * W[0]",
    "W = np.where(W > 0, W, W)", "X = X[..., ::-1]", "X = X.mT.copy().mT", "X = X * X[..., :1]",
    "X = np.repeat(X[..., :: {step}], {step}, -1)", "X = np.maximum(X, 0)", "X[..., 1] = 2",
    "W[2] = 1", "W[...] = W", *["Y = X @ W"] * 4, "Y = (W.T @ X.mT).mT", "Y = Y + W[1]",
    "Y = X[..., 1:] @ W[:-1]", "Y = X[..., ::2] @ W[1::2]", "Y = np.maximum(Y, Y)", "Y += X @ W",
    "R = X @ W[:, 3:]", "R = X[..., 0, :] @ W", "R = Y @ W.T", "R = X.mT @ Y", "R = W.T @ W",
    *["R = mb.nn.dense(rounded(X), q, activation=None)"] * 3, "R = rounded(X) @ W", "R = X @ X.mT",
    "R = (X * X[..., :1]) @ (W * W[0])", "R = (X > 7) @ (W > 6)", "R = abs((X + 1j) @ (W * 1j))",
]  # fmt: skip
# The body of a loop over layers. X is a state, C a cache, and `x` and `y` are passed on.
_LAYERS = [
    *["X = np.tanh(X @ layer['w'])"] * 3, "X = mb.nn.rms_norm(X, layer['gain'])", "X = X - X / 2",
    "X = X[::-1]", "X = X * layer['gain']", "X = np.tanh(X @ first['w'].T)", "X = softmax(X)",
    "X = mb.nn.attention(X, C, C, 2, causal=True, offset={offset})", "X = X + C.mean(0)",
    "C[: len(x)] = X", "C[-1] = X[0]", "C[1:] = C[:-1]", "X = C[: len(x)] * 1", "X = C[-len(x) :]",
    "X[0] = 0.5", "X *= 0.75", "X = X + fixed", "X = X * layer['rate']", "y = X", "x, y = y, x",
]  # fmt: skip
# These may keep the layers from being rolled.
_OBSTACLES = [
    "C *= 0.5", "layer['gain'] += X[0] / 8", "total = total + X.mean()", "kept.append(X)",
    "X = X + first['cache'][0]", "X = X + before['cache'][0]", "fixed[0] += X[1] / 8",
]  # fmt: skip


def softmax(s):
    weights = np.exp(s - s.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def seen(s, offset):
    return np.arange(s.shape[-1]) <= np.arange(s.shape[-2])[:, None] + offset


def rounded(x):
    """To 8 bits, in blocks along the last axis."""
    return mb.nn.dequantize(mb.nn.quantize(x.reshape(-1, x.shape[-1]).T)).T.reshape(x.shape)


class Program:
    """Grows a line at a time, and keeps the lines that NumPy can run."""

    def __init__(self, seed):
        self.chance, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.lines, self.names, self.free_axes = [], {}, {}
        self.tolerance = 2e-4
        (self._chain, self._factors, self._chain, self._layers)[seed % 4]()

    def _normal(self, *shape):
        return self.numbers.standard_normal(shape, np.float32)

    def _chain(self):
        pick = self.chance.choice
        batch, m, n = pick([(), (1,), (2,), (3,), (2, 2)]), pick([97, 192, 260]), pick([260, 400])
        m, n, size = pick([m, m, m, n, 1, 5]), pick([n, n, n, 1100]), pick([8, 16, 24, 64])
        keys = pick([batch, batch, (), batch[1:], (*batch[:-1], 1)])
        q, k, v = (self._normal(*x, size) for x in [(*batch, m), (*keys, n), (*keys, n)])
        self.args = {"q": q, "k": k, "v": v, "at": np.array(pick([0, 7, -3, 150]))}
        self.free_axes = pick([{}, {}, {"q": -2}, {"k": -2, "v": -2}, {"q": -2, "k": -2, "v": -2}])
        self.names = {"Q": ["q"], "K": ["k", "v"]}
        self._grow(["S = Q @ K.mT / 4"], 1)
        self._grow(_CHAINS, self.chance.randint(3, 9))
        self._finish("QR", "SK")

    def _factors(self):
        pick = self.chance.choice
        m, k, n = pick([1, 2, 4, 5, 13, 50, 130]), pick([64, 132, 576, 1100]), pick([36, 128, 600])
        wide = pick(["float32", "float32", "float64", "int32"])
        narrow = ["int8", "uint8", "int16", *([bfloat16, "float16", wide] * (wide != "int32"))]
        shapes = (*pick([(), (), (3,)]), m, k), (k, n)
        x, w = (self.numbers.integers(-9, 9, s).astype(pick(narrow)) for s in shapes)
        self.args = {"x": x, "w": pick([w, w.T.copy().T]), "q": mb.nn.quantize(w, pick([4, 8]))}
        self.free_axes = pick([{}, {}, {"x": -2}])
        self.lines = [f"k4, X0, W0 = {k // 4}, x.astype('{wide}'), w.astype('{wide}')"]
        self.names, self.tolerance = {"X": ["X0"], "W": ["W0"]}, 1e-5
        self._grow([line for line in _FACTORS if "Y" not in line], self.chance.randint(0, 4))
        self._grow(["Y = X @ W"], 1)
        self._grow(_FACTORS, self.chance.randint(0, 4))
        self._finish("YR", "W")

    def _layers(self):
        pick, normal = self.chance.choice, self._normal
        rows, size = pick([2, 5, 40]), pick([16, 48])
        layers = [
            {"w": normal(size, size) / size**0.5, "gain": np.tanh(normal(size))}
            | {"cache": normal(rows + 9, size), "rate": normal(1) / 2}
            for _ in range(pick([10, 13]))
        ]
        self.args = {"x": normal(rows, size), "layers": layers, "at": np.array(pick([0, 4]))}
        order = pick([*["layers"] * 7, "layers[::-1]", "layers * 2", "layers[:4] * 3"])
        self.lines = [
            "y, fixed, total, kept, first = x * 2, np.cos(x), 0, [x], layers[0]",
            f"for before, layer in zip(layers[::-1], {order}, strict=False):",
        ]
        self.names = {"X": ["x", "y"], "C": ["layer['cache']"]}
        self._grow(_LAYERS, self.chance.randint(3, 7), "    ")
        self._grow(_OBSTACLES, pick([0, 0, 1]), "    ")
        self._grow(["x = np.tanh(softmax(X) @ layer['w']) + x / 2 + (X + y) / 8"], 1, "    ")
        self._grow(_LAYERS, self.chance.randint(0, 2), "    ")
        self.lines.append(f"return x, total, {pick(['y', 'fixed', 'kept[-1]', 'sum(kept)', '0'])}")
        self.tolerance = 2e-3

    def _filled(self, line):
        pick = self.chance.choice
        fields = {"axis": [-1, -2], "side": [0, 1], "flag": [True, False], "step": [2, 4]}
        fields |= {"heads": [1, 1, 2], "offset": [0, 0, 20, -2, "at"]}
        line = line.format(**{name: pick(choices) for name, choices in fields.items()})

        def earlier(found):
            names = self.names[found[0]]
            return pick([names[-1], pick(names)])

        return re.sub(r"(?<![.\w])[A-Z]\b(?! = )", earlier, line)

    def _grow(self, lines, count, indent=""):
        goal = len(self.lines) + count
        for _ in range(20 * count):
            if len(self.lines) == goal:
                break
            try:
                line = self._filled(self.chance.choice(lines))
                kind, name = (
                    line[0] * (line[1:4] == " = " and line[0].isupper()),
                    f"t{len(self.lines)}",
                )
                line = indent + (name + line[1:] if kind else line)
                with np.errstate(over="raise", invalid="raise"):
                    self._function([*self.lines, line])(*copy.deepcopy(self.args).values())
            except (KeyError, ValueError, IndexError, FloatingPointError, mb.ShapeError, TypeError):
                continue
            self.lines.append(line)
            self.names.setdefault(kind, []).append(name)

    def _finish(self, kinds, rarely):
        results = [name for kind in kinds for name in self.names.get(kind, [])[-2:]]
        results += [self.names[kind][-1] for kind in rarely if self.chance.random() < 0.15]
        self.lines.append(f"return {', '.join(results)},")

    def _function(self, lines):
        source = "\n    ".join([f"def program({', '.join(self.args)}):", *lines]) + "\n"
        name, names = f"<large program {hash(source)}>", dict(globals())
        linecache.cache[name] = len(source), None, source.splitlines(True), name
        exec(compile(source, name, "exec"), names)
        return names["program"]

    def _spec(self, name, x):
        if name not in self.free_axes:
            return x
        shape = list(x.shape)
        shape[self.free_axes[name]] = "keys" if name in "kv" else "rows"
        return mb.spec(tuple(shape), x.dtype)

    def check(self):
        function, (ours, theirs) = self._function(self.lines), map(copy.deepcopy, [self.args] * 2)
        run = mb.kernel(function)
        if self.free_axes:
            run = run.compile(*map(self._spec, ours, ours.values()))
        results = run(*ours.values()), function(*theirs.values())
        for got, expected in zip(
            *map(_leaves, zip(results, (ours, theirs), strict=True)), strict=True
        ):
            is_exact = expected.dtype.kind in "biu"
            got, expected = got.astype(float), expected.astype(float)
            margin = 0 if is_exact else self.tolerance * abs(expected).max(initial=1)
            np.testing.assert_allclose(got, expected, 0, margin, err_msg="\n".join(self.lines))


def _leaves(tree):
    if isinstance(tree, dict | list | tuple):
        return [
            x for part in (tree.values() if isinstance(tree, dict) else tree) for x in _leaves(part)
        ]
    return [np.asarray(tree)]


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, end=" ", flush=True)
        program = Program(seed)
        try:
            program.check()
        except Exception:
            shapes = [f"{x.dtype}{list(x.shape)}" for x in _leaves(program.args)[:4]]
            print("FAILED", shapes, program.free_axes, *program.lines, sep="\n")
            print(traceback.format_exc(-3)[-900:])
