"""Results as lines for the terminal, and as the table and chart in docs/."""

import json
import re
import statistics
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path

from .harness import OURS, duration

DOCS = Path(__file__).parent.parent / "docs"
_LIBRARIES = ("numpy", "scipy", "jax", "numba", "torch", "onnxruntime", "llama_cpp_python")
# The chart has these rows, under these labels, and the worst of all.
_HEADLINES = {
    "program: Mandelbrot 400x400": "Mandelbrot, a plain loop",
    "program: N-body, scalars 1000": "N-body, a plain loop",
    "program: edit distance 600x700": "Edit distance, a plain loop",
    "program: heat, swapping 256x256": "Heat equation over time",
    "dense 256x256x256": "Dense layer with tanh, 256",
    "softmax 2048x1024": "Softmax",
    "matmul 1024 f32": "Matrix product, 1024",
    "causal attention 8x512x64": "Causal attention, 512 tokens",
    "training: SGD on 784-512-512-10, one kernel": "A training step",
    "SmolLM2 4 bits: the 65th token": "A language model's token, 4 bits",
    "sparse matvec f32": "Sparse matrix by vector",
}
# Rows that guard against regressions, or are much like another. The table has them if they miss.
_UNLISTED = re.compile(
    "growth|GPU|TPU|^memory: (added|sum|bfl)|over 50$|without libraries|^(log|tanh) |^loops:"
    "|x @ w.T|^dense (3|250)x|^in jax.jit: dense|f64|^call: a named|weighted|unique.*float"
    "|^cholesky (65536|4096)|transposed matvec|MiniLM 1x|8 bits: (cold|peak)|Julia|LU by|forward"
)


@dataclass(frozen=True)
class Row:
    """A speed-up that should reach `target`, or else a `value` that should not exceed it."""

    name: str
    target: float | None
    speedup: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    value: float = 0
    unit: str = ""
    detail: str = ""
    group: tuple[str, float] | None = None

    @property
    def peers(self) -> list[str]:
        """The fastest first."""
        return sorted(self.seconds.keys() - {OURS}, key=self.seconds.__getitem__)

    @property
    def goal(self) -> str:
        if self.target is None:
            return ""
        if self.speedup is None:
            return f"≤ {self.target:.3g}" + " MISSED" * (self.value > self.target)
        return f"≥ {self.target:.3g}" + " MISSED" * (self.speedup < self.target)

    @property
    def is_listed(self) -> bool:
        return "MISSED" in self.goal or not _UNLISTED.search(self.name)

    def cells(self) -> tuple[str, ...]:
        result = f"{self.value:.2f}{self.unit}" if self.speedup is None else f"{self.speedup:.2f}x"
        ours = duration(self.seconds[OURS]) if self.seconds else ""
        peers = ", ".join(f"{peer} {duration(self.seconds[peer])}" for peer in self.peers)
        return self.name, ours, result, self.goal, self.detail, peers


_COLUMNS = ("Work", "Time", "Result", "Target", "Detail", "Peers")
_LINE = "{:<38} {:>8} {:>8}  {:<14} {:<28} {}"


def heading() -> str:
    return _LINE.format(*_COLUMNS)


def line(row: Row) -> str:
    return _LINE.format(*row.cells()).rstrip()


def group_means(rows: list[Row]) -> list[Row]:
    groups: dict[tuple[str, float], list[float]] = {}
    for row in rows:
        if row.group:
            groups.setdefault(tuple(row.group), []).append(row.speedup)
    return [
        Row(f"{name}, geometric mean of {len(speedups)}", goal, statistics.geometric_mean(speedups))
        for (name, goal), speedups in groups.items()
    ]


def record(measured: list[Row], names: list[str], machine: str) -> None:
    """Replaces the measured rows in the documents. Others stay, if from the same set-up."""
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _LIBRARIES if name in installed)
    setup, store = f"{machine}; {versions}", DOCS / "benchmark.json"
    earlier = json.loads(store.read_text()) if store.exists() else {}
    by_name = {row["name"]: Row(**row) for row in earlier.get(setup, [])}
    by_name |= {row.name: row for row in measured}
    rows = [by_name[name] for name in names if name in by_name]
    store.write_text(json.dumps({setup: list(map(asdict, rows))}, indent=1) + "\n")

    listed = [row for row in rows + group_means(rows) if row.is_listed]
    cells = [_COLUMNS, ["---"] * len(_COLUMNS), *(row.cells() for row in listed)]
    table = f"Measured on {setup}.\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in cells)
    page = DOCS / "performance.md"
    between_marks = r"(?s)(?<=<!-- results -->\n).*(?=<!-- end of results -->)"
    page.write_text(re.sub(between_marks, lambda _: table, page.read_text()))
    draw(headlines([row for row in rows if row.seconds]), machine, DOCS / "benchmark.svg")


def headlines(races: list[Row]) -> list[Row]:
    worst = min(races, key=lambda row: row.speedup)
    labels = _HEADLINES | {worst.name: f"Worst of {len(races)}: {worst.name.split(': ')[-1]}"}
    chosen = [replace(row, name=labels[row.name]) for row in races if row.name in labels]
    return sorted(chosen, key=lambda row: -row.speedup)


def draw(rows: list[Row], machine: str, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 0.8 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(
        [row.name for row in rows],
        [row.speedup - 1 for row in rows],
        left=1,
        color=["#2a7ab9" if row.speedup >= 1 else "#d9822b" for row in rows],
    )
    for bar, row in zip(bars, rows, strict=True):
        label = f" {row.speedup:.1f}x {row.peers[0].split(' with ')[0]}"
        axes.text(max(row.speedup, 1), bar.get_center()[1], label, va="center", fontsize=10)
    speedups = [1, *(row.speedup for row in rows)]
    axes.set_xscale("log", base=2)
    axes.set(xlim=(min(speedups) / 1.2, max(speedups) * 2), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params(labelsize=10, left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    figure.suptitle(f"Speed-up over the fastest peer ({machine})", fontsize=11)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, metadata={"Date": None})
