"""Backward on a thread that has no Python frame, as autograd's thread for a device has none."""

import _thread
import contextlib
import operator
import os
import queue
import sys
import threading
from collections import deque
from functools import partial

import torch
from support.gpu_like import streams
from torch import overrides
from torch.utils import _python_dispatch


class Engine:
    def __init__(self, stock):
        self._stock, self._lock = stock, threading.Lock()
        self._process = self._thread = None

    def __getattr__(self, name):
        return getattr(self._stock, name)

    def run_backward(self, *args, **kwargs):
        backward = partial(self._stock.run_backward, *args, **kwargs)
        transformed = torch._C._functorch.peek_interpreter_stack() or torch.compiler.is_compiling()
        if transformed or (self._process, self._thread) == (os.getpid(), threading.get_ident()):
            return backward()
        with self._lock:
            stack = contextlib.ExitStack()
            self._call(partial(_take_over, stack, *_thread_state()))
            result = self._call(backward)
            self._call(stack.close)
            return result

    def _call(self, function):
        if self._process != os.getpid():
            self._process, self._tasks, self._results = os.getpid(), queue.SimpleQueue(), queue.SimpleQueue()
            loop = map(self._results.put, map(operator.call, iter(self._tasks.get, None)))  # all of it in C
            self._thread = _thread.start_new_thread(deque, (loop, 0))
        hook, sys.unraisablehook = sys.unraisablehook, lambda event: self._on_error(event, hook)
        try:
            self._tasks.put(function)
            result = self._results.get()
        finally:
            sys.unraisablehook = hook
        if isinstance(result, BaseException):
            raise result
        return result

    def _on_error(self, event, hook):
        if threading.get_ident() != self._thread or "thread started by" not in (event.err_msg or ""):
            return hook(event)
        self._process = None
        self._results.put(event.exc_value)


def _thread_state():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    modes = *overrides._get_current_function_mode_stack(), *_python_dispatch._get_current_dispatch_mode_stack()
    return keys, modes, streams.current_stream(), torch.get_num_threads()


def _take_over(stack, keys, modes, stream, threads):
    """The engine gives its threads the caller's state."""
    torch.set_num_threads(threads)
    stack.enter_context(streams.on_stream(stream))
    for mode in modes:
        stack.enter_context(mode)
    stack.enter_context(torch._C._ForceDispatchKeyGuard(*keys))


def install():
    torch.autograd.Variable._execution_engine = Engine(torch.autograd.Variable._execution_engine)
