"""Saves and restores a model with the checkpoint manager of MaxText's training engine."""

import os
import types

import numpy as np
import pathwaysutils
from flax import nnx
from maxtext.training_engine import checkpointing

pathwaysutils.initialize()
# It wants gs:// or a FUSE mount, and a test has neither.
checkpointing._is_on_fuse_mount = lambda path: True
config = types.SimpleNamespace(
    async_checkpointing=True,
    async_checkpointing_timeout_secs=None,
    checkpoint_period=1,
    checkpoint_storage_device_host_concurrent_gb=1,
    checkpoint_storage_use_ocdbt=False,
    checkpoint_storage_use_zarr3=False,
    colocated_python_checkpointing=False,
    max_num_checkpoints_to_keep=None,
    save_checkpoint_on_start=False,
)
saved, restored = (nnx.Linear(512, 512, rngs=nnx.Rngs(seed)) for seed in (1, 2))
manager = checkpointing.CheckpointManager(os.path.abspath("engine"), config)
assert manager.save_checkpoint(1, checkpointing.CheckpointState(model=saved))
manager.wait_until_finished()
assert manager.restore_checkpoint(checkpointing.CheckpointState(model=restored))[0] == 1
np.testing.assert_array_equal(restored.kernel[...], saved.kernel[...])
manager.close()
