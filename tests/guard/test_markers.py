"""A rewritten module does what the original does, whichever of its markers are switched on."""

import ast
import itertools
import random
import sys
import textwrap
import traceback

import pytest

from instep.guard.in_rank import branches, markers

pytestmark = pytest.mark.quick


class Writer:
    """Writes random programs. `v(n)` and `items(n)` give values that note every use that is made of them."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count()

    def fill(self, forms, **parts):
        text = self.random.choice(forms)
        for name, make in parts.items():
            while f"<{name}>" in text:
                text = text.replace(f"<{name}>", make(), 1)
        return text

    def expression(self, depth=2):
        if not depth or self.random.random() < 0.3:
            return f"v({next(self.numbers)})"
        forms = [
            "(<e> if <e> else <e>)",
            "(<e> and <e>)",
            "(<e> or <e> or <e>)",
            "(not <e>)",
            "(<e>, <e>)",
            "[<e> for i in items(<n>) if <e>]",
            "{i: <e> for i in items(<n>) for j in enumerate(items(<n>))}",
            "any(<e> for i in items(<n>))",
            "(lambda: <e>)()",
            "use(<e>, key=<e>)",
        ]
        return self.fill(forms, e=lambda: self.expression(depth - 1), n=lambda: str(next(self.numbers)))

    def block(self, depth, in_loop=False):
        forms = ["<e>", "x = <e>", "x = (y := <e>)", "return <e>", "yield <e>", "if <e>: raise KeyError(<n>)"]
        forms += ["if <e>: continue", "if <e>: break"] * in_loop
        forms += depth * [
            "if <e>:\n<b>\nelif <e>:\n<b>\nelse:\n<b>",
            "for i in items(<n>):\n<loop>\nelse:\n<b>",
            "while <e> and fuel():\n<loop>",
            "try:\n<b>\nexcept KeyError:\n<b>\nelse:\n<b>\nfinally:\n    <e>",
            "with context(<e>):\n<b>",
            "match bool(<e>):\n case True if <e>:\n<b>\n case False:\n<b>",
        ]
        parts = {
            "e": self.expression,
            "n": lambda: str(next(self.numbers)),
            "b": lambda: self.block(depth - 1, in_loop),
            "loop": lambda: self.block(depth - 1, True),
        }
        return textwrap.indent("\n".join(self.fill(forms, **parts) for _ in range(self.random.randint(1, 2))), "    ")


def behaviour(code, seed):
    log, dice, fuel = [], random.Random(seed), iter(range(1, 20))

    class Value:
        def __init__(self, number):
            self.number = number
            log.append(("made", number))

        def __bool__(self):
            log.append(("asked", self.number))
            return dice.random() < 0.5

        def __repr__(self):
            return f"v({self.number})"

        def __enter__(self):
            log.append("enter")

        def __exit__(self, *_):
            log.append("exit")

    def items(number):
        for index in range(dice.randrange(3)):
            log.append(("drew", number))
            yield index

    names = {"v": Value, "items": items, "fuel": lambda: next(fuel, 0), "context": lambda _: Value(-1)}
    names["use"] = lambda value, key: (value, key)
    exec(code, names)
    try:
        log.extend(map(repr, names["outer"]()))
    except KeyError as error:
        log.append([frame.lineno for frame in traceback.extract_tb(error.__traceback__)[1:]])
    return log, names["function"].__doc__, sorted(names["function"].__code__.co_varnames)


@pytest.mark.parametrize("share_on", [0, 0.5, 1])
def test_a_rewritten_program_does_the_same(monkeypatch, share_on):
    hits = []

    def enter(key, regions, sites):
        dice = random.Random(key)
        sys._getframe(1).f_globals.update(
            {markers.switch_name(key, region): dice.random() < share_on for region in regions},
            **{markers.MARK: hits.append, markers.BACK: lambda _, value: value, markers.ORDER: lambda _, value: value},
        )

    monkeypatch.setattr(branches, "enter", enter)
    for seed in range(60):
        text = f"def function():\n    'Its docstring.'\n    yield\n{Writer(seed).block(2)}\n"
        text += "def outer():\n    yield (yield from function())"
        marked = compile(markers.rewrite(ast.parse(text), text), "train.py", "exec")
        for dice in range(4):
            assert behaviour(marked, dice) == behaviour(compile(text, "train.py", "exec"), dice), text
    assert bool(hits) == bool(share_on)
