"""The source of envs that keep state outside their instances, in every way that we know of."""

import textwrap

HEAD = """
import collections, dataclasses, enum, functools, importlib, itertools, logging, os, random, signal
import string, sys, threading, time, typing
from random import gauss
import gymnasium, numpy as np
from numpy.random import rand
"""

# name: (code at the top of the module, the body of a function of `self` that returns a number)
COPIED = {
    "a list": ("SEEN = []", "SEEN.append(1); return len(SEEN)"),
    "a global": ("CALLS = 0", "global CALLS; CALLS += 1; return CALLS"),
    "an array": ("TABLE = np.zeros(2)", "TABLE[0] += 1; return TABLE[0]"),
    "a class attribute": (
        "",
        "c = type(self); c.n = getattr(c, 'n', 0) + 1; return c.n",
    ),
    "metadata": ("", "self.metadata['n'] += 1; return self.metadata['n']"),
    "a default": ("def remember(x=[]): x.append(1); return len(x)", "return remember()"),
    "a closure": ("tick = (lambda c: lambda: next(c))(iter(range(10**9)))", "return tick()"),
    "a function's attribute": ("def f(): pass\nf.n = 0", "f.n += 1; return f.n"),
    "a generator object": ("RNG = np.random.default_rng(0)", "return RNG.random()"),
    "a class's space": ("", "return self.noise.sample()[0]"),
    "a singleton": (
        "class One:\n"
        "    it = None\n"
        "    def __new__(cls):\n"
        "        cls.it = cls.it or object.__new__(cls)\n"
        "        return cls.it",
        "One().n = getattr(One(), 'n', 0) + 1; return One().n",
    ),
    "an enum's member": (
        "class Side(enum.Enum):\n    BUY = 1",
        "Side.BUY.n = getattr(Side.BUY, 'n', 0) + 1; return Side.BUY.n",
    ),
    "a dataclass": (
        "@dataclasses.dataclass\nclass Config:\n    n: typing.Optional[int] = 0\nCONFIG = Config()",
        "CONFIG.n += 1; return CONFIG.n",
    ),
    "a union of classes": (
        "class A: pass\nclass B: pass\nITEM, OLD = A | B, typing.Union[A, B]",
        "return isinstance(A(), ITEM) + isinstance(B(), OLD)",
    ),
    "a generic alias": (
        "class Stack(typing.Generic[typing.TypeVar('T')]): n = 0\nINTS = Stack[int]",
        "kind = type(INTS()); kind.n += 1; return kind.n",
    ),
    "a module's dict": ("import sibling", "return sibling.__dict__.get('N', -1)"),
    "np.random": ("", "return np.random.random()"),
    "numpy's cached normal": ("", "return np.random.normal()"),
    "random": ("", "return random.random()"),
    "random's cached normal": ("", "return random.gauss(0, 1)"),
    "an import of random": ("", "import numpy.random as r; return r.rand()"),
    "a variable that is read": ("", "return len(os.environ.get('PATH')) + len(os.environ['PATH'])"),
    "a sibling": ("import sibling", "sibling.N += 1; return sibling.N"),
    "a late import": ("", "import late; late.N += 1; return late.N"),
    "an import by name": ("", "m = importlib.import_module('na' + 'med'); m.N += 1; return m.N"),
    "a namesake of a library": ("import tree", "tree.N += 1; return tree.N"),
    "an installed package by name": (
        "",
        "m = importlib.import_module('plug' + 'in'); m.N += 1; return m.N",
    ),
    "a function that only sounds like rendering": (
        "import deck\ndef draw_card(): deck.N += 1; return deck.N",
        "if self.render_mode == 'human': self.render()\nreturn draw_card()",
    ),
    "a trusted package's constant": (
        "",
        "torques = gymnasium.make('Acrobot-v1').unwrapped.AVAIL_TORQUE\n"
        "torques[0] += 1; return torques[0]",
    ),
}
ONLY_IN_MODULES = {
    "a cache": (
        "@functools.cache\ndef store(): return []",
        "store().append(1); return len(store())",
    ),
    "an integer of ctypes": ("from ctypes import c_int8", "return c_int8(200).value"),
    "np.random by name": ("", "return rand()"),
    "random by name": ("", "return gauss(0, 1)"),
    "its own registered class": (
        "class Inner(gymnasium.Env):\n"
        "    observation_space = action_space = gymnasium.spaces.Discrete(2)\n"
        "    made = 0\n"
        "if 'Inner-v0' not in gymnasium.registry:\n"
        "    gymnasium.register('Inner-v0', Inner)",
        "kind = type(gymnasium.make('Inner-v0').unwrapped); kind.made += 1\n"
        "return kind.made + 100 * (kind is Inner)",
    ),
}

# name: (code at the top, the body, a part of the reason)
APART = {
    "sleeping": ("", "time.sleep(0)", "time.sleep"),
    "sleeping by name": ("from time import sleep as nap", "nap(0)", "time.sleep"),
    "a table of functions": ("T = {0: lambda: os.getpid()}", "T[0]()", "os.getpid"),
    "a thread": ("", "threading.Thread()", "threading.Thread"),
    "a socket": ("", "import socket; socket.gethostname()", "socket"),
    "a signal": ("", "signal.getsignal(2)", "signal"),
    "a variable": ("", "os.environ['PORT'] = '1'", "os.environ"),
    "numpy's errors": ("", "np.seterr(over='ignore')", "numpy.seterr"),
    "an attribute of sys": ("sys.n = 0", "sys.n += 1", "changes sys"),
    "a library's class": ("", "gymnasium.Wrapper.n = 1", "changes gymnasium.Wrapper"),
    "torch": ("", "if self is None: import torch; torch.nn", "torch"),
    "OpenCV's generator": ("", "import cv2; cv2.setRNGSeed(1)", "cv2.setRNGSeed"),
    "pyplot": ("", "if self is None: import matplotlib.pyplot as p; p.plot()", "pyplot"),
    "pygame's display": ("import pygame", "pygame.display.set_mode((4, 4))", "pygame.display"),
    "MuJoCo's callback": ("import mujoco", "mujoco.set_mjcb_control(None)", "set_mjcb_control"),
    "numba's generator": (
        "import numba\nroll = numba.njit(lambda: np.random.rand())",
        "if self is None: roll()",
        "numba",
    ),
    "native code": ("", "import posix_ipc; posix_ipc.Semaphore", "posix_ipc"),
    "a YAML tag": ("import yaml\nyaml.add_constructor('!side', int)", "pass", "add_constructor"),
    "a patch": ("gymnasium.Wrapper.helper = lambda self: 1", "pass", "gymnasium.Wrapper"),
    "a log handler": (
        "logging.getLogger('sim').addHandler(logging.StreamHandler())",
        "pass",
        "logging.StreamHandler",
    ),
    "a library's variables": ("", "vars(functools)['n'] = 1", "functools"),
}
# These keep state in a library or in native code, and need not be packed.
ELSEWHERE = {
    "a namespace package": (
        "",
        "importlib.import_module('folders.a.b.' + 'leaf')\n"
        "m = sys.modules['folders'].a.b.leaf; m.N += 1; return m.N",
    ),
    "sys.modules": ("N = 0", "m = sys.modules[__name__]; m.N += 1; return m.N"),
    "the C library": ("import ctypes\nLIBC = ctypes.CDLL(None)", "return LIBC.rand()"),
    "a library's module": ("", "string.n = getattr(string, 'n', 0) + 1; return string.n"),
    "a library's dict": (
        "import errno",
        "errno.errorcode[-len(errno.errorcode)] = ''; return len(errno.errorcode)",
    ),
    "decimal's context": (
        "import decimal",
        "decimal.getcontext().prec += 1; return decimal.getcontext().prec",
    ),
    "a variable": (
        "",
        "os.environ['N'] = os.environ.get('N', '') + 'x'; return len(os.environ['N'])",
    ),
    "a logger": ("LOG = logging.getLogger('sim')", "LOG.setLevel(LOG.level + 1); return LOG.level"),
    "a context variable": (
        "import contextvars\nVAR = contextvars.ContextVar('n', default=0)",
        "VAR.set(VAR.get() + 1); return VAR.get()",
    ),
    "a thread's local": (
        "LOCAL = threading.local()",
        "LOCAL.n = vars(LOCAL).get('n', 0) + 1; return LOCAL.n",
    ),
    "an iterator": ("NUMBERS = (x for x in range(10**6))", "return next(NUMBERS)"),
    "a ufunc": (
        "CALLS2 = []\nCOUNTED = np.frompyfunc(lambda x: CALLS2.append(x) or len(CALLS2), 1, 1)",
        "return COUNTED(0)",
    ),
    "a row of a table": ("ROW = np.zeros(2, [('x', int)])[0]", "ROW['x'] += 1; return ROW['x']"),
    "a stream": ("import io\nSTREAM = io.BytesIO()", "STREAM.write(b'x'); return STREAM.tell()"),
}
# What a script may do with the env's module before it makes the vector env.
PRELUDES = [
    "pass",
    "import package",
    "import package; package.Leaky().reset()",
    "import package; package.Leaky.noise.seed(5); package.Leaky.metadata['n'] = 9",
]


def source(leaks):
    """An env whose observation has a number from each of these leaks."""
    tops = "\n".join(top for top, *_ in leaks)
    methods = "".join(
        f"    def _leak{i}(self):\n{textwrap.indent(body, ' ' * 8)}\n"
        for i, (_, body, *_) in enumerate(leaks)
    )
    calls = "".join(f"self._leak{i}() or 0, " for i in range(len(leaks)))
    return f"""{HEAD}
{tops}

class Colour(enum.Enum):
    RED = 1

@dataclasses.dataclass
class Order:
    size: int

class Leaky(gymnasium.Env):
    metadata = {{"n": 0, "render_modes": []}}
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, ({len(leaks)},), np.float64)
    action_space = gymnasium.spaces.Discrete(3)
    noise = gymnasium.spaces.Box(0, 1, (1,), seed=0)
    order = Order(0)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {{}}

    def step(self, action):
        if action == 2:
            raise RuntimeError("asked for")
        self.t += 1
        info = {{"colour": Colour.RED, "order": Order(self.t)}}
        return self.observe(), float(type(self.order) is Order), self.t == 3, False, info

    def observe(self):
        return np.array([{calls}], np.float64)

{methods}
"""


def write_siblings(folder):
    """What lies in `folder / "site-packages"` counts as installed."""
    installed = ("site-packages/plugin", "site-packages/deck")
    for name in ("sibling", "late", "named", "tree", "folders/a/b/leaf", *installed):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.py").write_text("N = 0")
    (folder / "site-packages/seeder.py").write_text("import random\nrandom.seed(3)")
    (folder / "native.py").write_text(
        "import ctypes\ndef roll(): return ctypes.pythonapi.Py_IsInitialized()"
    )
