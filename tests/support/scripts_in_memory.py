"""Runs a script's text in this process, with its source where Python looks for it."""

import linecache
import zlib


def run_script(source, **names):
    """Its globals at the end."""
    file = f"<script {zlib.crc32(source.encode())}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names := {"__name__": "__main__", **names})
    return names
