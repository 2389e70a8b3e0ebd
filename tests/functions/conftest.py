import pytest

import dunscaith


@pytest.fixture(autouse=True)
def own_root(tmp_path, root, monkeypatch):
    """Cancel what a test leaves running."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.setenv("DUNSCAITH_ROOT", str(root))
    monkeypatch.chdir(tmp_path)
    yield
    for marker in sorted(root.glob("active/*")):
        dunscaith.cancel(marker.stem)
