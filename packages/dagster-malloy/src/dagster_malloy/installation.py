"""Gives a project that we write the very packages that we are running on.

An unrelated package is published under the name dagster-malloy, so none is left to an index.
"""

import csv
import io
import json
from importlib.metadata import Distribution, distribution
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

_PACKAGES = ("dagster-malloy", "dagster-malloy-warehouses", "malloy-core")


class Dependencies(NamedTuple):
    toml: str
    """The end of `[project]`, from `dependencies` on, and then `[tool.uv.sources]`."""
    wheels: dict[str, bytes]
    """The files that it names, by path from the project's folder."""


def dependencies(extra: str, *others: str) -> Dependencies:
    """Return what a pyproject.toml needs for our packages, with this extra, and for others."""
    needs, sources, wheels = [], [], {}
    for name in _PACKAGES:
        package = distribution(name)
        extras = f"[{extra}]" if extra and name == "dagster-malloy" else ""
        needs.append(f"{name}{extras}>={package.version}")
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        if origin.get("dir_info", {}).get("editable"):
            path = json.dumps(url2pathname(urlsplit(origin["url"]).path), ensure_ascii=False)
            sources.append(f"{name} = {{ path = {path}, editable = true }}")
        else:
            # An installer does not record where `--find-links` found a wheel, and a URL may hold
            # a token.
            stem = f"{name.replace('-', '_')}-{package.version}"
            wheels[path := f"wheels/{stem}-py3-none-any.whl"] = _repack(package, stem)
            sources.append(f'{name} = {{ path = "{path}" }}')
    lines = [
        "dependencies = [",
        *(f'    "{need}",' for need in (*needs, *others)),
        "]",
        "",
        "# The copy that wrote this project. The dagster-malloy on PyPI is an unrelated package.",
        "[tool.uv.sources]",
        *sources,
    ]
    return Dependencies("\n".join(lines), wheels)


def _repack(package: Distribution, stem: str) -> bytes:
    """Make an installed pure-Python package a wheel again, with the same bytes each time."""
    record = f"{stem}.dist-info/RECORD"
    added_by_installer = (
        "INSTALLER",
        "REQUESTED",
        "direct_url.json",
        "uv_cache.json",
        "uv_build.json",
    )
    rows, data = io.StringIO(), io.BytesIO()
    listing = csv.writer(rows)
    with ZipFile(data, "w") as wheel:
        for file in package.files or ():
            # Bytecode has no hash, and scripts lie outside site-packages.
            if file.hash and ".." not in file.parts and file.name not in added_by_installer:
                wheel.writestr(ZipInfo(str(file)), file.read_binary(), ZIP_DEFLATED)
                listing.writerow([file, f"{file.hash.mode}={file.hash.value}", file.size])
        listing.writerow([record, "", ""])
        wheel.writestr(ZipInfo(record), rows.getvalue(), ZIP_DEFLATED)
    return data.getvalue()
