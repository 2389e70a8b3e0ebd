"""The settings: facts of the site, and defaults for each extension."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import field
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictBool

from dunscaith.frozen import frozen
from dunscaith.spec.built_in import BUILT_IN
from dunscaith.spec.model import Line, Model
from dunscaith.spec.namespace import Namespace
from dunscaith.spec.reading.document import Document, Elsewhere, read_bytes
from dunscaith.spec.reading.remedies import A_MAPPING, keys_at
from dunscaith.spec.server import Serving
from dunscaith.spec.settings_files import account, home, settings_files

DEFAULT_TRANSPORT = "commands"

_KIND = "settings file"


class Images(Model):
    runtime: Literal["apptainer", "pyxis"] = "apptainer"
    program: Line = "apptainer"
    gpu_flag: Line = "--nv"
    default: Line | None = None
    presets: Mapping[Line, Line] = {}


@frozen
class Settings:
    root: str | None = None
    python: str | None = None
    """The compute nodes' interpreter."""
    follow_ups: bool = True
    submit_from_compute: bool = True
    rendezvous_host: str | None = None
    """A template, in which {node} stands for the first node's name."""
    transport: str = DEFAULT_TRANSPORT
    """How the adapter reads the queue."""
    images: Images = field(default_factory=Images)
    volumes: Mapping[str, str] = field(default_factory=dict)
    share: str | None = None
    serving: Serving = field(default_factory=Serving)
    sections: Mapping[str, Model] = field(default_factory=dict)

    def section(self, namespace: Namespace) -> Model:
        """Return an extension's section of the settings, or its defaults if no file has one."""
        return self.sections.get(namespace.name) or namespace.settings()


def _path(template: str) -> str:
    if re.search(r"[{}$]", template.replace("{user}", "")):
        raise ValueError("only {user} and a leading ~ are expanded; write the rest out")
    if template != "~" and not template.startswith(("/", "~/")):
        raise ValueError("write an absolute path, or one that starts with ~/")
    return template


def _host(template: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.:-]+", template.replace("{node}", "n")):
        raise ValueError('write a host\'s name, in which {node} is expanded, such as "{node}-ib"')
    return template


_Path = Annotated[Line, AfterValidator(_path)]


class _Site(Model):
    root: _Path | None = None
    python: _Path | None = None
    follow_ups: StrictBool = True
    submit_from_compute: StrictBool = True
    rendezvous_host: Annotated[Line, AfterValidator(_host)] | None = None
    transport: Line = DEFAULT_TRANSPORT
    images: Images = Field(default_factory=Images)
    volumes: Mapping[Line, _Path] = {}
    share: _Path | None = None
    serving: Serving = Field(default_factory=Serving)


def load_settings(
    namespaces: Iterable[Namespace], environ: Mapping[str, str] = os.environ
) -> Settings:
    """Read the site's settings file and then the user's, which overrides it key by key.

    `namespaces` are the adapters' extensions, and are not iterated when there is no file. Raise
    BadInputError for any mistake.
    """
    paths = settings_files(environ)
    if not paths:
        return Settings()
    known = (*BUILT_IN, *namespaces)
    site = _Site()
    sections = {namespace.name: namespace.settings() for namespace in known}
    for path in paths:
        facts, given = _read(path, known)
        presets = {"presets": {**site.images.presets, **facts.images.presets}}
        models = {"models": {**site.serving.models, **facts.serving.models}}
        joined = {
            "images": site.images.overlaid(facts.images).model_copy(update=presets),
            "serving": site.serving.overlaid(facts.serving).model_copy(update=models),
            "volumes": {**site.volumes, **facts.volumes},
        }
        site = site.overlaid(facts).model_copy(update=joined)
        sections = {name: section.overlaid(given[name]) for name, section in sections.items()}
    return Settings(
        root=site.root and _expand(site.root, environ),
        python=site.python and _expand(site.python, environ),
        follow_ups=site.follow_ups,
        submit_from_compute=site.submit_from_compute,
        rendezvous_host=site.rendezvous_host,
        transport=site.transport,
        images=site.images,
        volumes={name: _expand(path, environ) for name, path in site.volumes.items()},
        share=site.share and _expand(site.share, environ),
        serving=site.serving,
        sections=sections,
    )


def _read(path: str, namespaces: Sequence[Namespace]) -> tuple[_Site, dict[str, Model]]:
    document = Document(_KIND, path, read_bytes(_KIND, path))
    names = [namespace.name for namespace in namespaces]
    for place in [(), *((name,) for name in names)]:
        if not isinstance(document.value(*place), dict | None):
            document.reject(place, A_MAPPING)
    document.refuse_bare_tilde("root", 'write "~" in quotes, or leave the key out')
    elsewhere = {
        key: Elsewhere(f"move it under {namespace.name}", (namespace.name, key))
        for namespace in namespaces
        for key in keys_at(namespace.settings)
    }
    site = document.check(_Site, besides=names, elsewhere=elsewhere)
    sections = {each.name: document.check(each.settings, (each.name,)) for each in namespaces}
    document.finish()
    return site, sections


def _expand(template: str, environ: Mapping[str, str]) -> str:
    path = template.replace("{user}", account(environ)[0])
    return (home(environ).rstrip("/") + path[1:] or "/") if path.startswith("~") else path
