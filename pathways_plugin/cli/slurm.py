"""`pathways slurm`"""

import argparse
import os
import shutil
import sys
from typing import NoReturn

from pathways_plugin.cli import scheduler_flags
from pathways_plugin.common import config, credentials
from pathways_plugin.common.errors import SetupError
from pathways_plugin.deploy import program, slurm


def run(flags: argparse.Namespace) -> NoReturn:
    scheduler_flags.check_passed_on(flags)
    if not shutil.which(flags.program[0]):
        raise SetupError(
            f"There is no command {flags.program[0]!r}. Write one as in `pathways slurm -- python "
            "train.py`."
        )
    token = credentials.token_from_environment() or credentials.new_token()
    environment = {**os.environ, config.TOKEN: token}
    with slurm.cluster(
        flags.address, flags.slices, flags.serve_flags, flags.worker_flags, environment
    ) as target:
        # The program finds the token in the head's record. In its environment, its own steps would
        # send that to their nodes unencrypted.
        has_record = credentials.find(target.address).token == token
        variables = {
            **(os.environ if has_record else environment),
            **config.for_client_of(str(target)),
        }
        status = program.run(flags.program, variables)
    sys.exit(status)
