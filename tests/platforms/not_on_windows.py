"""The default tests that can't run on Windows, or under Wine, each with its reason.

A name stands for every test whose id begins with it. A test that looks for what it needs, such as a compiler or the
native recorder, skips by itself and is not listed.
"""

import ctypes
import sys

ONLY_ON_LINUX = {
    "Windows has no named pipes among its files": [
        "model/test_folders.py::test_what_may_be_a_model_has_its_cause",
    ],
    "on Windows a file's mode can't forbid reading": [
        "model/test_folders.py::test_what_cannot_be_opened_has_its_cause",
    ],
}
NOT_UNDER_WINE = {
    "Wine makes no symbolic links": [
        "model/test_folders.py::test_links_are_followed_once_and_never_upwards",
    ],
}


def reason_to_skip(test_id):
    if sys.platform != "win32":
        return None
    is_wine = hasattr(ctypes.windll.ntdll, "wine_get_version")
    table = {**ONLY_ON_LINUX, **(NOT_UNDER_WINE if is_wine else {})}
    return next((why for why, names in table.items() if test_id.removeprefix("tests/").startswith(tuple(names))), None)
