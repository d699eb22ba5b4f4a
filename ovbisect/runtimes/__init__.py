"""Runtimes turn a Probe into a Record. Each lives in a worker process, so a crash or a hang is a result."""
