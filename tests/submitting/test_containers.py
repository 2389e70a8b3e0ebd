"""Images and mounts against the settings."""

import pytest

from dunscaith.errors import BadInputError
from dunscaith.spec.settings import Images, Settings
from dunscaith.submitting.containers import containers, locate_image
from tests.manifest.reading import manifest, read

IMAGES = Images(presets={"pytorch": "/images/pytorch.sif", "@mine": "registry.invalid/mine:2"})


@pytest.mark.parametrize(
    ("given", "image"),
    [
        ("pytorch", "/images/pytorch.sif"),
        ("@mine", "docker://registry.invalid/mine:2"),
        ("debian:12", "docker://debian:12"),
        ("oras://registry.invalid/a", "oras://registry.invalid/a"),
        ("/", "/"),
    ],
)
def test_an_image_is_a_preset_a_reference_or_a_path(given, image):
    assert locate_image(given, IMAGES) == image


@pytest.mark.parametrize(("given", "said"), [("@fav", "has pytorch, @mine"), ("a.sif", "no /")])
def test_any_other_image_is_refused(given, said):
    with pytest.raises(BadInputError, match=said):
        locate_image(given, IMAGES)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"outputs": "/out"}, "outputs is a mount, and the job has no image"),
        ({"share": "/s", "roles": [{"name": "a", "image": "a:1"}, {"name": "b"}]}, "role b has no"),
        ({"image": "a:1", "share": "/s"}, "share has nothing to mount"),
        ({"image": "a:1", "volumes": ["rows:/data"]}, 'there is no volume "rows"'),
        ({"image": "a:1", "env": {"A-B": "c"}}, "cannot enter an image"),
    ],
)
def test_what_cannot_be_carried_out_is_refused(keys, said):
    with pytest.raises(BadInputError, match=said):
        containers(read(manifest(**keys)).job, Settings())
