"""The callbacks' script for Trainer, with its SaveOnStop and its own resume."""

import os
import runpy
import sys

del os.environ["UNEDITED"]
runpy.run_path(os.path.join(sys.path[0], "with_trainer.py"), run_name="__main__")
