"""A module of the project's own, for data_on_the_box.py."""

import pathlib

import numpy as np


def read(folder, number):
    """One of the .npy files in a folder, in the order of their names."""
    files = sorted(pathlib.Path(folder).expanduser().glob("*.npy"))
    return np.load(files[number % len(files)]).astype(np.float32)
