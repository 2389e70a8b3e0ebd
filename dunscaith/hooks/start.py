"""Runs at the start of every Python of a job, as the sitecustomize of hooks.zip.

It hands over to the site's own sitecustomize, and waits for the import of a framework. Most
processes import none, so this imports nothing either. It must parse in Python 3.6.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

ARCHIVE = os.path.dirname(__spec__.origin or "") if __spec__ else ""
# These come from the archive, even where the environment has a copy, so that there is only one.
BROUGHT = ("dunscaith.hooks", "dunscaith.callbacks")
# The modules for which `attach` has something to do.
WATCHED = frozenset(
    (
        *(
            "torch",
            "safetensors",
            "safetensors.torch",
            "torch.distributed.checkpoint.state_dict_saver",
        ),
        *("transformers.trainer", "lightning.pytorch", "pytorch_lightning"),
        *("wandb", "mlflow.tracking.client", "torch.utils.tensorboard.writer"),
        "tensorboardX.writer",
    )
)
# Kept for `resumeArgs`, since a program may change sys.argv.
ARGUMENTS = list(getattr(sys, "argv", ()))


class Finder:
    """Supplies our own packages, and gives each watched module a loader that calls `attach`."""

    arguments = ARGUMENTS

    def __init__(self) -> None:
        self._finding: "set[str]" = set()  # noqa: UP037

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        is_ours = name == "dunscaith" or name in BROUGHT
        if not (is_ours or name in WATCHED) or name in self._finding:
            return None
        from importlib.machinery import ModuleSpec, PathFinder

        if name in BROUGHT:
            return PathFinder.find_spec(name, [ARCHIVE + "/lib/dunscaith"])
        spec = self._ask_others(name, path, target)
        if is_ours:
            return spec or ModuleSpec(name, None, is_package=True)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = Loader(spec)  # type: ignore[assignment]
        return spec

    def invalidate_caches(self) -> None:
        pass

    def _ask_others(self, name: str, path: "Any", target: "Any") -> "ModuleSpec | None":
        self._finding.add(name)  # another finder may ask all of them too
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            return next(
                filter(None, (each.find_spec(name, path, target) for each in finders)), None
            )
        finally:
            self._finding.discard(name)


class Loader:
    """Stands for a module's own loader until the module is run."""

    def __init__(self, spec: "ModuleSpec") -> None:
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: "ModuleType") -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)  # type: ignore[union-attr]
        call("attach", "attach", self._spec.name)


def call(module: str, function: str, argument: object) -> None:
    """Call a function of the hooks. Whatever goes wrong there, the program goes on."""
    try:
        getattr(__import__("dunscaith.hooks." + module, fromlist=["_"]), function)(argument)
    except Exception as error:
        try:  # noqa: SIM105, since contextlib is not loaded
            __import__("dunscaith.hooks.channel", fromlist=["_"]).stand_aside("the hooks", error)
        except Exception:
            pass


def start() -> None:
    # A job that a job has submitted may have the archives of both.
    sys.path[:] = [each for each in sys.path if not each.endswith("/hooks.zip")]
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the site's own sitecustomize, which this file has hidden
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)
        if "DISPATCH_HOOKS" in os.environ:
            sys.meta_path.insert(0, Finder())
            for name in WATCHED.intersection(sys.modules):
                call("attach", "attach", name)
            if ARGUMENTS[:1] and "\n" + ARGUMENTS[0] + "\n" in os.getenv("DISPATCH_SAVERS", ""):
                call("loop_ledger", "add_resume_args", ARGUMENTS)


if __name__ == "sitecustomize":
    start()
