"""What differs between systems, and must come out right on each."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ovbisect import endings
from ovbisect.disks import lacks_room
from ovbisect.model.module_source import module_source
from ovbisect.model.stored import store
from ovbisect.quoting import command_line
from ovbisect.report.several import ending_in_words
from ovbisect.scratch import move, remove, temporary_folder


@pytest.mark.parametrize(
    ("status", "words", "kind"),
    [
        (0, "exited with 0", None),
        (3, "exited with 3", None),
        (2**32 - 1, f"exited with {2**32 - 1}", None),
        (-11, "was ended by SIGSEGV", endings.is_a_crash),
        (-6, "was ended by SIGABRT", endings.is_a_crash),
        (0xC0000005, "was ended by an access violation (0xC0000005)", endings.is_a_crash),
        (0xC000008E, "was ended by an exception (0xC000008E)", endings.is_a_crash),
        (-2, "was ended by SIGINT", endings.was_interrupted),
        (143, "exited with 143", endings.was_interrupted),
        (0xC000013A, "was ended by Ctrl-C (0xC000013A)", endings.was_interrupted),
        (-9, "was ended by SIGKILL", endings.was_killed),
        (0xC0000017, "was ended by a lack of memory (0xC0000017)", endings.was_killed),
    ],
)
def test_an_exit_status_means_the_same_on_every_system(status, words, kind):
    kinds = [each for each in (endings.is_a_crash, endings.was_interrupted, endings.was_killed) if each(status)]
    assert (ending_in_words(status), kinds) == (words, [kind] if kind else [])


def test_the_shell_reads_a_printed_command_as_it_was_meant():
    arguments = ["my folder\\", "x[1,3]", "a&b", "Convert<f16>", "it's", 'say "no"', "", "C:\\models\\é.xml"]
    line = command_line([sys.executable, "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *arguments])
    assert json.loads(subprocess.run(line, shell=True, capture_output=True).stdout) == arguments


def test_an_id_on_the_hub_keeps_its_slash():
    assert module_source(Path("hf:google-t5/t5-small")).location == "google-t5/t5-small"


def test_a_file_that_was_mapped_when_its_tensor_went_is_deleted_with_a_later_one(tmp_path):
    array = store(np.ones(2**15), tmp_path).owned().load()
    assert array.sum() == 2**15
    del array
    store(np.ones(2**15), tmp_path).owned()
    assert list(tmp_path.iterdir()) == []


def test_a_mapped_file_is_handed_over_and_its_folder_goes_once_it_is_free(tmp_path):
    with temporary_folder(tmp_path) as folder:
        stored = store(np.ones(2**15), folder)
        array = stored.load()
        move(Path(stored.path), tmp_path / "moved")
    assert (tmp_path / "moved").read_bytes() == array.tobytes()
    del array
    remove(tmp_path / "moved")
    assert list(tmp_path.iterdir()) == []


def test_an_unknown_error_is_no_full_disk():
    assert lacks_room(RuntimeError(f"can't write: {os.strerror(errno.ENOSPC)}"))
    assert not lacks_room(RuntimeError("Unknown error in a kernel"))
