"""A worker that crashes or hangs on request."""

import ctypes
import os
import threading


class Actions:
    def __init__(self, context):
        pass

    def pid(self):
        return os.getpid()

    def crash(self):
        """On a thread that starts at a bad address, since ctypes would catch the fault of a call of its own."""
        ctypes.windll.kernel32.CreateThread(None, 0, ctypes.c_void_p(8), None, 0, None)
        self.hang()

    def hang(self):
        threading.Event().wait()
