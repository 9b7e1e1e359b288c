"""A project that we write never asks an index for our packages."""

import io
import json
from importlib.metadata import Distribution
from zipfile import ZipFile

from dagster_malloy import installation


def test_a_copy_from_a_url_becomes_a_wheel_and_the_url_is_not_written(tmp_path, monkeypatch):
    def installed(name):
        info = tmp_path / f"{name}-0.5.0.dist-info"
        info.mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Name: {name}\nVersion: 0.5.0\n")
        (info / "direct_url.json").write_text(json.dumps({"url": "https://u:token@example.com"}))
        files = (f"{info.name}/{file},sha256=x,1\n" for file in ("METADATA", "direct_url.json"))
        (info / "RECORD").write_text("".join(files))
        return Distribution.at(info)

    monkeypatch.setattr(installation, "distribution", installed)
    needs = installation.dependencies("postgres")
    assert '"dagster-malloy[postgres]>=0.5.0"' in needs.toml
    assert "token" not in needs.toml
    assert len(needs.wheels) == 3
    for path, wheel in needs.wheels.items():
        assert f'{{ path = "{path}" }}' in needs.toml
        names = [name.partition("/")[2] for name in ZipFile(io.BytesIO(wheel)).namelist()]
        assert names == ["METADATA", "RECORD"]
