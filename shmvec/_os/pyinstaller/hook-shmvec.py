"""Tells PyInstaller about the modules that shmvec's processes import by name."""

hiddenimports = ["shmvec._os.fresh", "shmvec._worker.sb3", "numpy.random"]
