"""What the first launch tells the `resume` question: the user's files, options and signals, and its datasets."""

import argparse
import signal
import sys
import time
from functools import partial
from typing import Any

from instep.check.probes import journal as check_journal
from instep.check.probes import position
from instep.check.resume import events
from instep.check.shorten import lengths, loaders
from instep.instrument import hooks, user_code
from instep.instrument.journal import Journal, shielded
from instep.instrument.probe import Probe


class UninterruptedRunProbe(Probe):
    def __init__(self, journal: Journal) -> None:
        super().__init__(check_journal.fail)
        self._journal = journal

    def install(self) -> None:
        self.keep(
            position.listen(backward=self._backward),
            loaders.listen(began=self._pass),
            hooks.on_call(argparse.ArgumentParser, "add_argument", lambda *args, **kwargs: self._option),
        )

    @shielded
    def _backward(self) -> None:
        if not position.process.backwards:
            modules = (each for each in list(sys.modules.values()) if issubclass(type(each), type(sys)))
            files = [object.__getattribute__(each, "__dict__").get("__file__") for each in modules]
            files += [frame.f_code.co_filename for frame in user_code.user_frames()]
            sources = {each for each in files if isinstance(each, str) and user_code.is_user_file(each)}
            self._journal.write(events.Began(time.time_ns(), sorted(sources), _users_signals()))

    @shielded
    def _pass(self, loader: Any, epochs: Any) -> None:
        self._journal.once(events.DatasetKind(epochs.number, lengths.kind_of(loader.dataset)))

    @shielded
    def _option(self, action: Any) -> None:
        if isinstance(action, argparse.Action) and action.option_strings:
            listed = action.choices if isinstance(action.choices, list | tuple) else ()
            choices = tuple(each for each in listed if isinstance(each, str))
            self._journal.once(events.Option(max(action.option_strings, key=len), action.nargs != 0, choices))


def _users_signals() -> list[int]:
    """Those with which a scheduler warns a job, and that the user's code handles."""
    numbers = signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP
    return [int(each) for each in numbers if _is_the_users(signal.getsignal(each))]


def _is_the_users(handler: Any) -> bool:
    function = handler.func if isinstance(handler, partial) else handler
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return code is not None and user_code.is_user_file(code.co_filename)
