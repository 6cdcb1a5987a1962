"""The conformance corpus: arrays that other implementations wrote."""

import sys
from subprocess import run


def test_every_array_of_the_corpus_reads_as_its_writer_meant(shared, corpus, options):
    check = [sys.executable, shared / "corpus/check.py", corpus]
    done = run([*check, "--device", options["device"], "--decode", options["decode"]], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "584 passed, 0 failed\n"), done.stderr
