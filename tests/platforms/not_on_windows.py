"""The tests that can't run on Windows, or under Wine, each with its reason.

A name stands for every test whose id begins with it. A test that looks for what it needs, such as a compiler or the
native recorder, skips by itself and is not listed.
"""

import ctypes
import sys

ONLY_ON_LINUX = {
    "Windows has no named pipes among its files": [
        "model/test_folders.py::test_what_may_be_a_model_has_its_cause",
    ],
    "Windows has no /dev/stdout": [
        "acceptance/test_outputs.py::test_a_log_that_stdout_is_added_to_keeps_its_lines",
    ],
    "Windows has no pseudo-terminal of this kind": [
        "acceptance/test_command.py::test_a_terminal_gets_a_progress_bar",
    ],
    "it sends a signal; test_windows.py has Ctrl-C": [
        "acceptance/test_processes.py::test_an_interrupted_run_leaves_no_process_and_no_file",
        "suite/test_gate.py::test_an_interrupted_gate_keeps_its_results_and_the_old_baseline",
        "suite/test_gate.py::test_an_entry_whose_process_is_killed_costs_no_other",
    ],
    "Windows has no SIGKILL, and kills no process for lack of memory": [
        "acceptance/test_large.py::test_a_worker_that_the_system_kills_is_no_crash_of_the_device",
    ],
    "it needs /bin/false": [
        "suite/test_versions.py::test_a_wrong_release_is_refused[CPU@/bin/false",
    ],
    "it runs a shell's script": [
        "acceptance/test_manual.py::test_the_commands_of_a_page",
        "suite/test_versions.py::test_a_users_own_build_is_run_and_its_path_stays_out_of_the_bug_report",
    ],
    "on Windows a file's mode says nothing of who may read it": [
        "acceptance/test_privacy.py::test_a_recorded_hunt_opens_nothing_to_others_until_its_files_are_whole",
        "capture/test_recording.py::test_only_its_owner_can_read_a_capture",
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
