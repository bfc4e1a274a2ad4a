"""`plain_programs`, with containers, objects, closures, generators and recursion mixed in.

python -m tests.container_programs 0 2000 cpu    # a long run over these seeds
"""

import functools
import re
from typing import NamedTuple

from tests import plain_programs
from tests.plain_programs import FLOATS, INTS, Writer

REFUSALS = "share|items widen|renamed it|after a jump|an iterator or a view"  # as the manual says


class Feature(NamedTuple):
    """Templates. $I is an integer, $F a float, $C a condition, and $i and $s are names."""

    prologue: str
    statements: list[str]
    integers: list[str]
    headers: list[str]
    result: str


FEATURES = [
    Feature(
        "xs = [1, 2, 3]; ys = xs if len(p) % 2 else [4]; zs = [5]",
        ["xs.append($I)", "xs[$I % len(xs)] = $I", "ys[-1] += 1", "if len(xs) > 1: $i = xs.pop()",
         "xs.insert($I, $I)", "xs.reverse()", "xs.sort()", "zs = xs[: $I % 4 + 1]",
         "zs = [z + 1 for z in xs[:5] if z > $I] + [0]", "xs.extend(zs[:2])", "zs[0] = $I",
         "if len(xs) > 2: del xs[$I % len(xs)]", "xs, zs = zs, xs", "xs += [$I]",
         "xs[1:2] = zs[:2]", "zs = sorted(xs[:6], key=lambda z: -z % 3)"],
        ["xs[$I % len(xs)] % 13", "len(ys) % 9", "max(zs) % 13", "xs.count($I) % 5", "zs[-1] % 7"],
        ["for $i in xs[:4]:", "for i, j in enumerate(zs[:3]):"],
        "xs + [99] + ys + [99] + zs",
    ),
    Feature(
        "a, b, c = [1, 2, 3], [4, 5, 6], [7, 8, 9]",
        ["a[$I % 3] = $I", "b[$I % 3] = $I", "c[0] = $I", "a[1] = $I", "a, b = b, a", "c = a[:]",
         "b = [$I, $I, 0]", "c = [z % 5 + 1 for z in b]", "c = a if $C else b", "a = c",
         "a = b = c[:]"],
        ["a[$I % 3]", "b[1]", "sum(c) % 9"],
        ["for $i in a:", "for i, j in enumerate(b):", "for j, k in zip(reversed(c), p):"],
        "a[:], b[:], c[:]",
    ),
    Feature(
        "rows = [[0], [1, 2], []]",
        ["rows[$I % len(rows)].append($I)", "rows.append([$I, $I])", "rows.append([])",
         "rows[1][$I % 2] = $I", "rows[0][0] += 1", "rows[-1] = rows[1][:2]",
         "row = rows[$I % len(rows)]; row.append($I)", "if len(rows) > 3: rows.pop()",
         "if rows[2]: $i = rows[2].pop()", "rows[2].extend(rows[1][:2])", "rows[1].sort()"],
        ["len(rows[$I % len(rows)]) % 7", "sum(rows[$I % len(rows)]) % 11", "rows[1][-1] % 9"],
        ["for $i in rows[$I % len(rows)][:3]:"],
        "[z for row in rows for z in row + [99]]",
    ),
    Feature(
        "table = {1: 2}",
        ["table[$I] = $I", "table[i] = table.get(i, 0) + 1", "$i = table.pop($I, 3) % 9",
         "if j in table: del table[j]", "$i = table.setdefault($I, $I) % 9", "table.clear()"],
        ["len(table) % 7", "table.get($I, -1) % 9", "int($I in table)"],
        ["for $i in list(table)[:3]:"],
        "[z for item in table.items() for z in item]",
    ),
    Feature(
        "marks = set()",
        ["marks.add($I)", "marks.add($I)", "marks.discard($I)", "marks.update(p[: $I % 4])"],
        ["len(marks) % 7", "int($I in marks)"],
        ["for $i in sorted(marks)[:3]:"],
        "sorted(marks)",
    ),
    Feature(
        "import collections, heapq; queue, heap = collections.deque([1], maxlen=4), [(0.5, 1)]",
        ["queue.append($I)", "queue.appendleft($I)", "if len(queue) > 1: $i = queue.popleft()",
         "queue[-1] = $I", "heapq.heappush(heap, ($F + 0.0, $I))",
         "if len(heap) > 1: $s, $i = heapq.heappop(heap)"],
        ["queue[0]", "len(queue)", "heap[0][1]", "sum(queue) % 9"],
        ["for $i in list(queue):"],
        "list(queue) + [z for _, z in heap]",
    ),
    Feature(
        "import types; box = same = types.SimpleNamespace(a=0, b=np.zeros(3)); state = {'t': 0.5}",
        ["box.a = $I", "same.a += 1", "box.b[$I % 3] = $F", "box.b = (box.b[::-1] + $F) % 4",
         "state['t'] = $F", "box.a, $i = i, same.a % 9", "same.b %= 2"],
        ["box.a % 9", "int(same.b[$I % 3])", "int(state['t'])"],
        ["for $i in range(box.a % 4):"],
        "[box.a, state['t'], box.b[0], box.b[1], box.b[2]]",
    ),
    Feature(
        """calls = 0
def count(by):
    nonlocal calls
    if by % 3 == 0:
        return -1
    calls += 1
    return (calls + by) % 7
def steps(stop, skip):
    for at in range(stop):
        if p[at] == skip:
            continue
        if p[at] > 7:
            return
        yield at
    yield -1""",
        ["count($I)", "$i = sum(z for z in steps($I % 19, $I) if z != $I) % 9", "calls = $I",
         "$s = max((x[z] for z in steps(n, $I)), default=0.5)"],
        ["count($I)", "calls % 9", "int(any(z == $I for z in steps(n, 2)))"],
        ["for $i in steps($I % 19, $I):", "for i, j in enumerate(steps(n, $I)):"],
        "calls",
    ),
    Feature(
        """trail, depth = [], 0
def descend(a, at):
    nonlocal depth
    if at <= 0:
        return a.copy(), 0
    depth += 1
    a[at] = (a[at] + a[at - 1]) % 4
    b, total = descend(a, at - 1 - p[at] % 2)
    trail.append(at)
    return (b + a) % 4, total + at""",
        ["u, $i = descend(v, $I % 6)", "$i = descend(x, $I % 5)[1]", "depth = 0"],
        ["depth % 9", "len(trail) % 7"],
        ["for $i in trail[-2:]:"],
        "trail + [depth]",
    ),
]  # fmt: skip


class ContainerWriter(Writer):
    def __init__(self, seed):
        super().__init__(seed)
        self.features = self.rng.sample(FEATURES, self.pick([1, 1, 2]))

    def filled(self, field):
        parts = {
            "I": lambda: f"({self.integer(self.pick([0, 0, 1]))})", "F": lambda: self.real(1),
            "C": lambda: self.condition(1),
            "i": lambda: self.pick(INTS), "s": lambda: self.pick(FLOATS),
        }  # fmt: skip
        template = self.pick(getattr(self.pick(self.features), field))
        return re.sub(r"\$(\w)", lambda match: f"{parts[match[1]]()}", template)

    def prologue(self):
        return [line for feature in self.features for line in feature.prologue.splitlines()]

    def integer(self, depth=2):
        is_ours = depth > 0 and self.chance(0.25)
        return f"({self.filled('integers')})" if is_ours else super().integer(depth)

    def simple(self):
        return self.filled("statements") if self.chance(0.65) else super().simple()

    def header(self):
        return self.filled("headers") if self.chance(0.25) else super().header()


def source_of(seed):
    writer = ContainerWriter(seed)
    names = ["i", "j", "k", "s", "t", *(feature.result for feature in writer.features)]
    writer.function("program", writer.pick([1, 2, 2]), lambda: ", ".join(names))
    return "\n".join(writer.lines) + "\n"


check = functools.partial(plain_programs.check, source_of=source_of, refusals=REFUSALS)

if __name__ == "__main__":
    plain_programs.main(check)
