"""Finding out how an env behaves and where its time goes, and saying what to change.

`report()`, `shmvec.check` and the benchmark's `--tune` all measure with costs.py, and take their
advice from advice.py.
"""
