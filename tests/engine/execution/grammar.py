"""Models as source text, in which one Python value scales a layer.

A case says where the value lives, how the step reaches it, when it changes and who changes it.
"""

import random
import types
from typing import NamedTuple

# Each home has a statement that makes the value, an expression that reads it, and a statement that
# sets it to `new`. `layer` is the layer, and `other` is another module.
HOMES = {
    "attribute": ("layer.k = 1.0", "layer.k", "layer.k = new"),
    "class": ("Layer.k = 1.0", "layer.k", "Layer.k = new"),
    "base class": ("Base.k = 1.0", "layer.k", "Base.k = new"),
    "global": ("K = 1.0", "K", "globals()['K'] = new"),
    "module": ("other.k = 1.0", "other.k", "other.k = new"),
    "closure": ("get, put = cell(1.0)", "get()", "put(new)"),
    "default": ("def get(box=[1.0]): return box[0]", "get()", "get.__defaults__[0][0] = new"),
    "keyword": ("def get(*, k=1.0): return k", "get()", "get.__kwdefaults__['k'] = new"),
    "function attribute": ("cell.k = 1.0", "cell.k", "cell.k = new"),
    "slots": ("layer.box = Box(1.0)", "layer.box.k", "layer.box.k = new"),
    "nested": (
        "layer.box = Box(Box(Box(Box(Box(1.0)))))",
        "layer.box.k.k.k.k.k",
        "layer.box.k.k.k.k.k = new",
    ),
    "computed name": ("layer.kk = 1.0", "getattr(layer, 2 * chr(107))", "layer.kk = new"),
    "integer key": ("layer.by = {3: 1.0}", "layer.by[3]", "layer.by[3] = new"),
    "tuple": ("layer.pair = (1.0, 'a')", "layer.pair[0]", "layer.pair = (new, 'a')"),
    "growing list": ("past = [1.0]", "past[-1]", "past.append(new)"),
    "numpy": ("host = np.ones(1)", "float(host[0])", "host[0] = new"),
    "buffer": ("layer._k = mx.array(1.0)", "layer._k", "layer._k = mx.array(new)"),
    "buffer in place": ("layer._k = mx.ones(1)", "layer._k", "layer._k[:] = new"),
    "array outside": ("box = Box(mx.array(1.0))", "box.k", "box.k = mx.array(new)"),
}

# Each way has a definition, and an expression of `x`, in which READ stands for the value.
WAYS = {
    "directly": ("", "x * READ"),
    "property": ("Base.p = property(lambda self: READ)", "x * self.p"),
    "static method": ("Base.s = staticmethod(lambda: READ)", "x * self.s()"),
    "class method": ("Base.c = classmethod(lambda cls: READ)", "x * self.c()"),
    "partial": ("scale = functools.partial(lambda a, x: a * x * READ, 1)", "scale(x)"),
    "table of functions": ("table = {'f': [lambda x: x * READ]}", "table['f'][0](x)"),
    "callable object": ("Box.__call__ = lambda self, x: x * READ\ncall = Box(0)", "call(x)"),
    "chained comparison": ("", "x if 0.9 < READ < 2 else x * 0.5"),
    "checkpoint": ("", "mx.checkpoint(lambda x: mx.tanh(x) * READ)(x)"),
    "gradient rule": (
        "same = mx.custom_function(lambda x: x * 1)\nsame.vjp(lambda x, g, y: g * READ)",
        "same(x)",
    ),
}

# Whether the value changes after step `n`. An epoch has five steps.
TIMES = {
    "never": "False",
    "every step": "True",
    "early": "n == 2",
    "once": "n == 7",
    "each epoch": "n % 5 == 0",
    "twice in a row": "n in (11, 12)",
}
WRITERS = ("callback", "data", "forward pass")

_SOURCE = """
import dataclasses, functools
import mlx.core as mx, mlx.nn as nn, numpy as np

@dataclasses.dataclass(slots=True)
class Box:
    k: object

def cell(k):
    def put(new):
        nonlocal k
        k = new
    return (lambda: k), put

class Base(nn.Module):
    pass

class Layer(Base):
    def __call__(self, x):
        {forward}
        return {expression}

layer = Layer()
{make}
{definition}

def change(n):
    if {when}:
        new = (0.5, 0.25)[n % 2]
        {write}
"""
_COUNTING = "self.calls = getattr(self, 'calls', 0) + 1; change(self.calls)"


class Case(NamedTuple):
    home: str
    way: str
    time: str
    writer: str

    def build(self):
        """A new module with the case's `layer`, and `change(n)` to call after step `n`."""
        make, read, write = HOMES[self.home]
        definition, expression = (text.replace("READ", read) for text in WAYS[self.way])
        source = _SOURCE.format(
            forward=_COUNTING if self.writer == "forward pass" else "",
            expression=expression,
            make=make,
            definition=definition,
            when=TIMES[self.time],
            write=write,
        )
        module = types.ModuleType(__name__)
        module.other = types.ModuleType("other")
        module.other.__file__ = "other.py"
        exec(compile(source, "cell.py", "exec"), vars(module))
        return module


def cases(count, seed):
    """Each choice of each kind comes up about equally often."""
    draws = random.Random(seed)
    columns = [
        draws.sample(list(kind) * -(-count // len(kind)), count)
        for kind in (HOMES, WAYS, TIMES, WRITERS)
    ]
    return [Case(*choices) for choices in zip(*columns, strict=True)]
