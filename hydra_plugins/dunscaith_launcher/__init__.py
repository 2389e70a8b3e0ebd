"""`hydra/launcher=dunscaith`. Hydra imports every module here whose name has no underscore."""
