"""Records of running processes, which a full disk has written in place."""

import json
import threading

import pytest

from llmhelper.errors import LlmhelperError
from llmhelper.files import overwrite, read_state

WHOLE = json.dumps({"version": 1, "pid": 7}).encode()
HALF_WRITTEN = {"no JSON": WHOLE[:-4], "JSON with a mixed key": WHOLE.replace(b"pid", b"pro")}


def read_pid(path):
    return read_state(path, 1, lambda document: document["pid"], "End the server")


@pytest.mark.parametrize("seen", HALF_WRITTEN.values(), ids=HALF_WRITTEN)
def test_a_reader_waits_for_a_writer_that_was_preempted(tmp_path, seen):
    path = tmp_path / "state.json"
    path.write_bytes(seen)
    writer = threading.Timer(0.1, overwrite, (path, WHOLE))
    writer.start()

    assert read_pid(path) == 7
    writer.join()


def test_a_record_that_stays_damaged_is_an_error(tmp_path):
    path = tmp_path / "state.json"
    path.write_bytes(WHOLE[:-4])

    with pytest.raises(LlmhelperError, match=r"state\.json is damaged"):
        read_pid(path)
